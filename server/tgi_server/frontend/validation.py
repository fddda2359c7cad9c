"""Checks a prompt and its options once, and turns them into a request that the engine can trust."""

import hashlib
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from tgi_server.config.config import Config
from tgi_server.frontend.answers.grammar import TEXT_GRAMMAR, answer_grammar
from tgi_server.frontend.answers.syntax import AnswerSyntax, Section
from tgi_server.frontend.chat.escaping import unescape
from tgi_server.frontend.chat.renderer import Chat, ChatRenderer
from tgi_server.frontend.images import TokenizedImage, expand_image_markers, image_cache_salt, locate_images
from tgi_server.frontend.options import Dialect, Grammar, Options, StopMode
from tgi_server.frontend.sampling import check_range, invalid_value, to_sampling, usable_defaults
from tgi_server.frontend.structured_output.grammar import (
    compile_grammar,
    supports_grammars,
    translate_grammar,
)
from tgi_server.frontend.token_rules import TokenRulesBuilder
from tgi_server.frontend.tokenizer import TextTokenizer, count_if_far_too_long, parse_ids
from tgi_server.protocol.errors import ContextLengthError, ValidationError, require_unicode
from tgi_server.protocol.messages import (
    MAX_BIASED_TOKENS,
    Beams,
    EngineInfo,
    Request,
    Sampling,
    ThinkingBudget,
)

MAX_STOP_CHARACTERS = 1024
MAX_STOP_TOKENS = 1024
MAX_BIAS = 100
# tgi-gaudi's default. With no end token to stop it, every answer would otherwise fill the context.
NEW_TOKENS_WITHOUT_EOS = 100

Prompt = str | Sequence[int] | Chat


class Limits(Struct, frozen=True, kw_only=True):
    """What the model and the server's settings allow a request."""

    vocab_size: int
    max_input_tokens: int
    max_total_tokens: int
    max_stop_sequences: int
    max_top_n_tokens: int
    ignore_eos: bool = False  # for every request
    no_grammar_reason: str | None = None  # why grammars are refused, if they are
    image_token: str = ""  # as in `EngineInfo`, like the next two
    image_marker: str = ""
    image_expansion: str = ""
    eos_ids: tuple[int, ...] = ()
    has_prefill_replicas: bool = False
    sampling_defaults: Mapping[str, int | float] = {}  # from generation_config.json


class ValidRequest(Struct, frozen=True, kw_only=True):
    """The engine's request, together with what the front end needs to turn its tokens into text."""

    request: Request
    prompt_text: str | None = None  # before truncation; None when the user gave ids
    stop: tuple[str, ...] = ()
    stop_token_ids: frozenset[int] = frozenset()
    stop_mode: StopMode = "exclude"
    detokenize: bool = True
    skip_special_tokens: bool = True
    syntax: AnswerSyntax | None = None  # if the answer may have more than text

    def with_request(self, **changes: Any) -> "ValidRequest":
        return replace(self, request=replace(self.request, **changes))


class Validator:
    """Validates requests for one model, with the checks in TGI's order. Threads may share it."""

    def __init__(self, tokenizer: TextTokenizer, chat_renderer: ChatRenderer, limits: Limits) -> None:
        self.tokenizer = tokenizer
        self.chat_renderer = chat_renderer
        self.limits = limits
        self._token_rules = TokenRulesBuilder(tokenizer, limits.vocab_size, limits.eos_ids)
        self._image_id = (tokenizer.encode(limits.image_token, add_special_tokens=False) or [-1])[-1]
        # The start tokens that the tokenizer adds cover no text.
        before_text = takewhile(lambda span: not span.text, tokenizer.spans("a"))
        self._start_ids = [span.id for span in before_text if span.id in tokenizer.special_tokens]

    @classmethod
    def for_engine(cls, info: EngineInfo, config: Config) -> "Validator":
        files = info.tokenizer
        limits = Limits(
            vocab_size=info.vocab_size,
            max_input_tokens=info.max_input_tokens,
            max_total_tokens=info.max_total_tokens,
            max_stop_sequences=config.server.max_stop_sequences,
            max_top_n_tokens=config.sampling.max_top_n_tokens,
            ignore_eos=config.sampling.text_generation_server_ignore_eos_token,
            no_grammar_reason=_no_grammar_reason(info, config),
            image_token=info.image_token,
            image_marker=info.image_marker,
            image_expansion=info.image_expansion,
            eos_ids=files.eos_ids,
            has_prefill_replicas=bool(config.parallel.prefill_replicas),
            sampling_defaults=usable_defaults(info.sampling_defaults),
        )
        return cls(TextTokenizer(files.tokenizer_json), ChatRenderer(files), limits)

    def validate(
        self,
        request_id: int,
        prompt: Prompt,
        options: Options,
        dialect: Dialect,
        images: Sequence[TokenizedImage] = (),
    ) -> ValidRequest:
        """Runs both halves of validation, `check_request` and `compile_grammar`, on the calling thread."""
        valid = self.check_request(request_id, prompt, options, dialect, images)
        return valid.with_request(grammar=self.compile_grammar(options.grammar, valid.syntax, dialect))

    def check_request(
        self,
        request_id: int,
        prompt: Prompt,
        options: Options,
        dialect: Dialect,
        images: Sequence[TokenizedImage],
    ) -> ValidRequest:
        """Renders, tokenizes and checks a request. The result has no grammar, as that can take seconds."""
        sampling = self._check_sampling(options, dialect)
        min_new_tokens = 1 if options.beams else dialect.min_new_tokens
        if options.max_new_tokens is not None and options.max_new_tokens < min_new_tokens:
            raise invalid_value(dialect.length_field, f">= {min_new_tokens}", options.max_new_tokens)
        self._check_stops(options, dialect)
        max_top_n = self.limits.max_top_n_tokens
        check_range(dialect.top_n_field, options.top_n_tokens, 0, max_top_n, "--max-top-n-tokens")
        check_range("prompt_logprobs", options.prompt_top_n_tokens, 0, max_top_n, "--max-top-n-tokens")
        text, ids = self._read_prompt(prompt, options, dialect, images)
        syntax = self._answer_syntax(prompt, text or "", options)
        max_new_tokens = self._max_new_tokens(len(ids), options.max_new_tokens, dialect)
        request = Request(
            id=request_id,
            prompt_ids=tuple(ids),
            max_new_tokens=max_new_tokens,
            sampling=sampling,
            top_n_tokens=max(options.top_n_tokens or 0, options.prompt_top_n_tokens or 0),
            score_prompt=options.score_prompt,
            ignore_eos=options.ignore_eos or self.limits.ignore_eos,
            token_rules=self._token_rules.build(options, max_new_tokens),
            thinking_budget=self._thinking_budget(syntax),
            beams=self._check_beams(options.beams),
            images=tuple(locate_images(ids, images, self._image_id)) if images else (),
            priority=check_priority(options.priority),
            cache_salt=image_cache_salt(images) + _hashed_salt(options.cache_salt),
        )
        return ValidRequest(
            request=request,
            prompt_text=text,
            stop=options.stop,
            stop_token_ids=frozenset(options.stop_token_ids),
            stop_mode=options.stop_mode,
            detokenize=options.detokenize,
            skip_special_tokens=options.skip_special_tokens or not options.detokenize,
            syntax=syntax,
        )

    def _check_sampling(self, options: Options, dialect: Dialect) -> Sampling:
        if dialect.uses_generation_config and options.beams is None:
            defaults = {"temperature": 1.0, **self.limits.sampling_defaults}
            unset = {name: value for name, value in defaults.items() if getattr(options, name) is None}
            options = replace(options, **unset)
        sampling, biases = to_sampling(options, strict_ranges=dialect.strict_ranges), options.logit_bias or {}
        if len(biases) > MAX_BIASED_TOKENS:
            raise invalid_value("logit_bias", f"for at most {MAX_BIASED_TOKENS} tokens", len(biases))
        for token_id, bias in biases.items():
            if not 0 <= token_id < self.limits.vocab_size:
                raise invalid_value(
                    "logit_bias", f"for token ids from 0 to {self.limits.vocab_size - 1}", token_id
                )
            check_range("logit_bias", bias, -MAX_BIAS, MAX_BIAS)
        return replace(
            sampling, bias_ids=tuple(biases), biases=tuple(biases.values()), watermark=options.watermark
        )

    def _check_beams(self, beams: Beams | None) -> Beams | None:
        if beams is not None:
            if self.limits.has_prefill_replicas:
                raise ValidationError("`use_beam_search` cannot go with `prefill_replicas`")
            if (needed := beams.width + len(self.limits.eos_ids)) > self.limits.max_top_n_tokens:
                raise ValidationError(
                    f"{beams.width} beams need max_top_n_tokens={needed} (--max-top-n-tokens)"
                )
        return beams

    def _answer_syntax(self, prompt: Prompt, text: str, options: Options) -> AnswerSyntax | None:
        budget = None if options.thinking_token_budget == -1 else options.thinking_token_budget
        if budget is not None and budget < 0:
            raise invalid_value("thinking_token_budget", ">= 0, or -1 for no limit", budget)
        if not isinstance(prompt, Chat):
            if budget is not None:
                raise ValidationError("`thinking_token_budget` needs `messages`, not a plain prompt")
            return None
        has_grammar = options.grammar is not None
        syntax = self.chat_renderer.answer_syntax(
            prompt, text, has_grammar=has_grammar, thinking_budget=budget
        )
        if options.beams is not None and syntax is not None and syntax.is_constrained:
            raise ValidationError(f"`{syntax.field}` cannot go with `use_beam_search`: leave one out")
        return syntax

    def _thinking_budget(self, syntax: AnswerSyntax | None) -> ThinkingBudget | None:
        if syntax is None or syntax.thinking_budget is None or (markers := syntax.format.reasoning) is None:
            return None
        start_ids, end_ids = (
            self.tokenizer.encode_within(syntax.tokens.unmark(each)) for each in (markers.start, markers.end)
        )
        has_started = syntax.section is Section.THINKING
        max_tokens = min(syntax.thinking_budget, self.limits.max_total_tokens) + (
            0 if has_started else len(start_ids)
        )
        return ThinkingBudget(max_tokens=max_tokens, end_ids=tuple(end_ids), has_started=has_started)

    def compile_grammar(
        self, grammar: Grammar | None, syntax: AnswerSyntax | None, dialect: Dialect
    ) -> str | None:
        """Returns the grammar that the engine enforces: the request's own, or that of a whole answer."""
        if grammar is None and not (syntax and syntax.is_constrained):
            return None
        if self.limits.no_grammar_reason:
            field = grammar.field if grammar else syntax and syntax.field
            raise ValidationError(f"`{field}` is not supported, as {self.limits.no_grammar_reason}")
        compile_own = compile_grammar if dialect.checks_grammar else translate_grammar
        own = None if grammar is None else compile_own(grammar)
        if syntax is None:
            return own
        whole = Grammar("lark", answer_grammar(syntax), syntax.field)
        return compile_grammar(whole, {TEXT_GRAMMAR: own} if own else {})

    def _check_stops(self, options: Options, dialect: Dialect) -> None:
        if len(options.stop_token_ids) > MAX_STOP_TOKENS:
            raise invalid_value(
                "stop_token_ids", f"at most {MAX_STOP_TOKENS} ids", len(options.stop_token_ids)
            )
        for token_id in options.stop_token_ids:
            check_range("stop_token_ids", token_id, 0, self.limits.vocab_size - 1)
        stops, limit = options.stop, self.limits.max_stop_sequences
        if stops and dialect.text_is_ids:
            raise ValidationError("`stop` needs text, and SKIP_TOKENIZER_IN_TGI is set: leave it out")
        if len(stops) > limit:
            raise invalid_value("stop", f"at most {limit} stop sequences", len(stops), "--max-stop-sequences")
        for stop in stops:
            if not 1 <= len(stop) <= MAX_STOP_CHARACTERS:
                raise invalid_value("stop", f"strings of 1 to {MAX_STOP_CHARACTERS} characters", len(stop))
            require_unicode(stop, "`stop`")

    def _read_prompt(
        self, prompt: Prompt, options: Options, dialect: Dialect, images: Sequence[TokenizedImage]
    ) -> tuple[str | None, Sequence[int]]:
        field = dialect.prompt_field
        if not isinstance(prompt, Chat) and len(prompt) == 0:
            raise ValidationError(f"`{field}` cannot be empty")
        truncate = self._truncation(options, dialect)
        if truncate is not None:
            # Until its tokens are put in, an image is one marker.
            truncate = max(truncate - sum(len(image.token_ids) - 1 for image in images), 1)
        text, ids = self._tokenize(
            prompt, options.add_special_tokens, truncate, dialect, has_images=bool(images)
        )
        if not ids:
            raise ValidationError(f"`{field}` cannot be empty, and this text has no tokens")
        if images:
            if len(ids) == truncate and (len(ids) == 1 or ids.count(self._image_id) < len(images)):
                raise ValidationError(
                    f"`{dialect.truncate_field}` would cut into an image: raise it, or leave it out"
                )
            ids = expand_image_markers(ids, images, self._image_id, self.limits.image_marker)
        # Text is checked too: a tokenizer can have added tokens that the model has no embedding for.
        for token_id in (min(ids), max(ids)):
            if not 0 <= token_id < self.limits.vocab_size:
                raise invalid_value(
                    field, f"tokens with ids from 0 to {self.limits.vocab_size - 1}", token_id
                )
        return text, ids

    def _truncation(self, options: Options, dialect: Dialect) -> int | None:
        limit = self.limits.max_input_tokens
        if options.truncate == -1 and not dialect.strict_ranges:
            available = self.limits.max_total_tokens - (options.max_new_tokens or 0)
            return available if 0 < available < limit else limit
        check_range(dialect.truncate_field, options.truncate, 1, limit, "--max-input-tokens")
        return options.truncate

    def _tokenize(
        self,
        prompt: Prompt,
        add_special_tokens: bool | None,
        truncate: int | None,
        dialect: Dialect,
        *,
        has_images: bool = False,
    ) -> tuple[str | None, Sequence[int]]:
        if not isinstance(prompt, str | Chat):
            return None, prompt[-(truncate or 0) :]
        if isinstance(prompt, str) and dialect.text_is_ids:
            return prompt, parse_ids(prompt, dialect.prompt_field)[-(truncate or 0) :]
        text = prompt if isinstance(prompt, str) else self.chat_renderer.render_escaped(prompt)
        if truncate is None:
            self._refuse_huge_text(text, dialect.prompt_field)
        adds_special = isinstance(prompt, str) if add_special_tokens is None else add_special_tokens
        expansion = self.limits.image_expansion if has_images else ""
        expanded = text.replace(self.limits.image_marker, expansion) if expansion else text
        ids = self.tokenizer.encode(expanded, add_special_tokens=adds_special, truncate=truncate)
        if len(ids) == truncate and text.startswith("".join(map(self.tokenizer.token_text, self._start_ids))):
            ids[: len(self._start_ids)] = self._start_ids  # a chat template writes them as part of the text
        return unescape(text), ids

    def _refuse_huge_text(self, text: str, field: str) -> None:
        limit = self.limits.max_input_tokens
        if count := count_if_far_too_long(text, limit, self.tokenizer.encode):
            raise ContextLengthError(
                f"`{field}` must have at most {limit} tokens. Given: more than {count} (--max-input-tokens)"
            )

    def _max_new_tokens(self, prompt_tokens: int, max_new_tokens: int | None, dialect: Dialect) -> int:
        prompt, length = f"`{dialect.prompt_field}`", f"`{dialect.length_field}`"
        available = self.limits.max_total_tokens - prompt_tokens
        if dialect.caps_length and max_new_tokens is not None:
            max_new_tokens = min(max_new_tokens, available)
        problems = []
        if max_new_tokens is not None and max_new_tokens > available:
            problems.append(
                f"{prompt} tokens + {length} must be <= {self.limits.max_total_tokens}. "
                f"Given: {prompt_tokens} {prompt} tokens and {max_new_tokens} {length} (--max-total-tokens)"
            )
        if prompt_tokens > self.limits.max_input_tokens:
            problems.append(
                f"{prompt} must have at most {self.limits.max_input_tokens} tokens. "
                f"Given: {prompt_tokens} (--max-input-tokens)"
            )
        if problems:
            raise ContextLengthError(". ".join(problems))
        if max_new_tokens is not None:
            return max_new_tokens
        return min(available, NEW_TOKENS_WITHOUT_EOS) if self.limits.ignore_eos else available


def check_priority(priority: int) -> int:
    check_range("priority", priority, -(2**63), 2**63 - 1)
    return priority


def _no_grammar_reason(info: EngineInfo, config: Config) -> str | None:
    if config.sampling.disable_grammar_support:
        return "the server runs with --disable-grammar-support"
    if not supports_grammars(info.tokenizer.tokenizer_json):
        return "the model's tokenizer is neither byte-level nor has a byte fallback"
    return None if info.tokenizer.eos_ids else "the model names no end token to finish a grammar with"


def _hashed_salt(salt: str | None) -> str:
    """Hashes a user's salt, under a prefix that keeps it from passing for an adapter's or an image's."""
    if not salt:
        return ""
    require_unicode(salt, "`cache_salt`")
    return f"salt:{hashlib.sha256(salt.encode()).hexdigest()}"
