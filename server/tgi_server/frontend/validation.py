"""A prompt and its options, checked once and turned into a request that the engine can trust."""

import hashlib
import math
import secrets
from collections.abc import Mapping, Sequence
from itertools import takewhile

from msgspec import Struct
from msgspec.structs import replace

from tgi_server.config.config import Config
from tgi_server.frontend.chat.escaping import unescape
from tgi_server.frontend.chat.prompt import Chat, ChatWriter
from tgi_server.frontend.id_text import parse_ids
from tgi_server.frontend.images import SeenImage, place_images, salt_of, with_images
from tgi_server.frontend.options import Dialect, Grammar, Options
from tgi_server.frontend.structured_output.grammar import can_guide, compile_grammar
from tgi_server.frontend.tokenizer import TextTokenizer
from tgi_server.frontend.tool_calls.call_syntax import CallSyntax
from tgi_server.frontend.tool_calls.offer import ToolError
from tgi_server.protocol.errors import ContextLengthError, ValidationError, require_unicode
from tgi_server.protocol.messages import MAX_BIASED_TOKENS, EngineInfo, Request, Sampling

MAX_STOP_CHARACTERS = 1024
MAX_TOP_K = 2**31 - 1
MAX_SEED = 2**64 - 1
MAX_STOP_TOKENS = 1024
MAX_BIAS = 100
# tgi-gaudi's default. With no end token to stop it, every answer would otherwise fill the context.
NEW_TOKENS_WITHOUT_EOS = 100

# The sampler computes in float32. Past these bounds a value chooses the same tokens, but could overflow.
_SMALLEST_FACTOR = 1e-12
_LARGEST_FACTOR = 1e12
_ALWAYS_COUNTED_CHARACTERS = 2**17
_AMPLE_CHARACTERS_A_TOKEN = 8
_TOKENS_THAT_A_CUT_MAY_ADD = 256

Prompt = str | Sequence[int] | Chat


class Limits(Struct, frozen=True, kw_only=True):
    vocab_size: int
    max_input_tokens: int
    max_total_tokens: int
    max_stop_sequences: int
    max_top_n_tokens: int
    ignore_eos: bool = False  # for every request
    grammar_obstacle: str | None = None
    image_token: str = ""


class ValidRequest(Struct, frozen=True, kw_only=True):
    """The engine's request, and what only the text side needs."""

    request: Request
    prompt_text: str | None = None  # before truncation; None when the user gave ids
    stop: tuple[str, ...] = ()
    stop_token_ids: frozenset[int] = frozenset()
    keep_stop: bool = False  # the whole token that completes a stop string stays in the answer
    include_stop: bool = False  # the stop string or token itself stays
    call_syntax: CallSyntax | None = None  # if tools are on offer

    def with_adapter(self, version: str) -> "ValidRequest":
        request = self.request
        return replace(
            self, request=replace(request, adapter=version, cache_salt=version + request.cache_salt)
        )


class Validator:
    """Safe to share between threads. The checks run in TGI's order."""

    def __init__(self, tokenizer: TextTokenizer, chat_writer: ChatWriter, limits: Limits) -> None:
        self.tokenizer = tokenizer
        self.chat_writer = chat_writer
        self.limits = limits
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
            grammar_obstacle=_grammar_obstacle(info, config),
            image_token=info.image_token,
        )
        return cls(TextTokenizer(files.tokenizer_json), ChatWriter(files), limits)

    def validate(
        self,
        request_id: int,
        prompt: Prompt,
        options: Options,
        dialect: Dialect,
        images: Sequence[SeenImage] = (),
        with_grammar: bool = True,  # or else the caller adds the result of `compile_grammar`, which is slow
    ) -> ValidRequest:
        sampling = self._with_biases(_sampling(options, dialect), options.logit_bias or {})
        if options.max_new_tokens is not None and options.max_new_tokens < dialect.min_new_tokens:
            raise _broken(dialect.length_field, f">= {dialect.min_new_tokens}", options.max_new_tokens)
        self._check_stops(options, dialect)
        most_top_n = self.limits.max_top_n_tokens
        _check_range(dialect.top_n_field, options.top_n_tokens, 0, most_top_n, "--max-top-n-tokens")
        text, ids = self._read_prompt(prompt, options, dialect, images)
        offer = prompt.tools if isinstance(prompt, Chat) else None
        call_syntax = self.chat_writer.call_syntax(offer) if offer else None
        request = Request(
            id=request_id,
            prompt_ids=tuple(ids),
            max_new_tokens=self._allowance(len(ids), options.max_new_tokens, dialect),
            sampling=sampling,
            top_n_tokens=options.top_n_tokens or 0,
            score_prompt=options.score_prompt,
            ignore_eos=options.ignore_eos or self.limits.ignore_eos,
            grammar=self.compile_grammar(options.grammar, call_syntax) if with_grammar else None,
            images=tuple(place_images(ids, images, self._image_id)) if images else (),
            cache_salt=salt_of(images) + _hashed_salt(options.cache_salt),
        )
        return ValidRequest(
            request=request,
            prompt_text=text,
            stop=options.stop,
            stop_token_ids=frozenset(options.stop_token_ids),
            keep_stop=dialect.keep_stop,
            include_stop=options.include_stop,
            call_syntax=call_syntax,
        )

    def _with_biases(self, sampling: Sampling, biases: Mapping[int, float]) -> Sampling:
        if len(biases) > MAX_BIASED_TOKENS:
            raise _broken("logit_bias", f"for at most {MAX_BIASED_TOKENS} tokens", len(biases))
        for token_id, bias in biases.items():
            if not 0 <= token_id < self.limits.vocab_size:
                raise _broken("logit_bias", f"for token ids from 0 to {self.limits.vocab_size - 1}", token_id)
            _check_range("logit_bias", bias, -MAX_BIAS, MAX_BIAS)
        return replace(sampling, bias_ids=tuple(biases), biases=tuple(biases.values()))

    def compile_grammar(self, grammar: Grammar | None, call_syntax: CallSyntax | None) -> str | None:
        if call_syntax is not None:
            if grammar is not None:
                raise ToolError(
                    f"`{grammar.field}` cannot go with `tools`: leave one out, or set `tool_choice` to `none`"
                )
            grammar = call_syntax.grammar()
        if grammar is None:
            return None
        if self.limits.grammar_obstacle:
            raise ValidationError(f"`{grammar.field}` is not supported, as {self.limits.grammar_obstacle}")
        return compile_grammar(grammar)

    def _check_stops(self, options: Options, dialect: Dialect) -> None:
        if len(options.stop_token_ids) > MAX_STOP_TOKENS:
            raise _broken("stop_token_ids", f"at most {MAX_STOP_TOKENS} ids", len(options.stop_token_ids))
        for token_id in options.stop_token_ids:
            _check_range("stop_token_ids", token_id, 0, self.limits.vocab_size - 1)
        stops, most = options.stop, self.limits.max_stop_sequences
        if stops and dialect.text_is_ids:
            raise ValidationError("`stop` needs text, and SKIP_TOKENIZER_IN_TGI is set: leave it out")
        if len(stops) > most:
            raise _broken("stop", f"at most {most} stop sequences", len(stops), "--max-stop-sequences")
        for stop in stops:
            if not 1 <= len(stop) <= MAX_STOP_CHARACTERS:
                raise _broken("stop", f"strings of 1 to {MAX_STOP_CHARACTERS} characters", len(stop))
            require_unicode(stop, "`stop`")

    def _read_prompt(
        self, prompt: Prompt, options: Options, dialect: Dialect, images: Sequence[SeenImage]
    ) -> tuple[str | None, Sequence[int]]:
        field = dialect.prompt_field
        if not isinstance(prompt, Chat) and len(prompt) == 0:
            raise ValidationError(f"`{field}` cannot be empty")
        truncate = self._truncation(options, dialect)
        if truncate is not None:
            # Until its tokens are put in, an image is one marker.
            truncate = max(truncate - sum(len(image.token_ids) - 1 for image in images), 1)
        text, ids = self._tokenize(prompt, options.add_special_tokens, truncate, dialect)
        if not ids:
            raise ValidationError(f"`{field}` cannot be empty, and this text has no tokens")
        if images:
            if len(ids) == truncate and (len(ids) == 1 or ids.count(self._image_id) < len(images)):
                raise ValidationError(
                    f"`{dialect.truncate_field}` would cut into an image: raise it, or leave it out"
                )
            ids = with_images(ids, images, self._image_id, self.limits.image_token)
        # Text is checked too: a tokenizer can have added tokens that the model has no embedding for.
        for token_id in (min(ids), max(ids)):
            if not 0 <= token_id < self.limits.vocab_size:
                raise _broken(field, f"tokens with ids from 0 to {self.limits.vocab_size - 1}", token_id)
        return text, ids

    def _truncation(self, options: Options, dialect: Dialect) -> int | None:
        most = self.limits.max_input_tokens
        if options.truncate == -1 and dialect.accepts_open_filters:
            room = self.limits.max_total_tokens - (options.max_new_tokens or 0)
            return room if 0 < room < most else most
        _check_range(dialect.truncate_field, options.truncate, 1, most, "--max-input-tokens")
        return options.truncate

    def _tokenize(
        self, prompt: Prompt, add_special_tokens: bool | None, truncate: int | None, dialect: Dialect
    ) -> tuple[str | None, Sequence[int]]:
        if not isinstance(prompt, str | Chat):
            return None, prompt[-(truncate or 0) :]
        if isinstance(prompt, str) and dialect.text_is_ids:
            return prompt, parse_ids(prompt, dialect.prompt_field)[-(truncate or 0) :]
        text = prompt if isinstance(prompt, str) else self.chat_writer.render_escaped(prompt)
        if truncate is None:
            self._refuse_by_its_start(text, dialect.prompt_field)
        adds = isinstance(prompt, str) if add_special_tokens is None else add_special_tokens
        ids = self.tokenizer.encode(text, add_special_tokens=adds, truncate=truncate)
        if len(ids) == truncate and text.startswith("".join(map(self.tokenizer.token_text, self._start_ids))):
            ids[: len(self._start_ids)] = self._start_ids  # a chat template writes them as part of the text
        return unescape(text), ids

    def _refuse_by_its_start(self, text: str, field: str) -> None:
        """Counting all of a huge text would take seconds, and hundreds of megabytes."""
        limit = self.limits.max_input_tokens
        length = max(_ALWAYS_COUNTED_CHARACTERS // 2, _AMPLE_CHARACTERS_A_TOKEN * limit)
        if len(text) > 2 * length:
            count = len(self.tokenizer.encode(text[:length])) - _TOKENS_THAT_A_CUT_MAY_ADD
            if count > limit:
                raise ContextLengthError(
                    f"`{field}` must have at most {limit} tokens. "
                    f"Given: more than {count} (--max-input-tokens)"
                )

    def _allowance(self, prompt_tokens: int, max_new_tokens: int | None, dialect: Dialect) -> int:
        prompt, length = f"`{dialect.prompt_field}`", f"`{dialect.length_field}`"
        room = self.limits.max_total_tokens - prompt_tokens
        problems = []
        if max_new_tokens is not None and max_new_tokens > room:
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
        return min(room, NEW_TOKENS_WITHOUT_EOS) if self.limits.ignore_eos else room


def _grammar_obstacle(info: EngineInfo, config: Config) -> str | None:
    if config.sampling.disable_grammar_support:
        return "the server runs with --disable-grammar-support"
    if not can_guide(info.tokenizer.tokenizer_json):
        return "the model's tokenizer is neither byte-level nor has a byte fallback"
    return None if info.tokenizer.eos_ids else "the model names no end token to finish a grammar with"


def _hashed_salt(salt: str | None) -> str:
    """The prefix keeps a user's salt from passing for that of an adapter or an image."""
    if not salt:
        return ""
    require_unicode(salt, "`cache_salt`")
    return f"salt:{hashlib.sha256(salt.encode()).hexdigest()}"


def _sampling(options: Options, dialect: Dialect) -> Sampling:
    # Each comparison is written so that NaN fails it.
    if not 0 <= options.temperature < math.inf:
        raise _broken("temperature", "finite and >= 0", options.temperature)
    repetition_penalty = 1.0 if options.repetition_penalty is None else options.repetition_penalty
    if not 0 < repetition_penalty < math.inf:
        raise _broken("repetition_penalty", "finite and strictly positive", repetition_penalty)
    _check_range("frequency_penalty", options.frequency_penalty, -2, 2)
    _check_range("presence_penalty", options.presence_penalty, -2, 2)
    keeps_likeliest = options.top_p == 0 and dialect.accepts_open_filters
    top_p = _SMALLEST_FACTOR if keeps_likeliest else _probability_mass("top_p", options.top_p, dialect)
    typical_p = _probability_mass("typical_p", options.typical_p, dialect)
    _check_range("top_k", options.top_k, -1 if dialect.accepts_open_filters else 1, MAX_TOP_K)
    _check_range("seed", options.seed, -(2**63) if dialect.accepts_open_filters else 0, MAX_SEED)
    greedy = Sampling(
        repetition_penalty=_bounded(repetition_penalty),
        frequency_penalty=options.frequency_penalty or 0.0,
        presence_penalty=options.presence_penalty or 0.0,
        watermark=options.watermark,
    )
    if options.temperature == 0:
        return greedy
    return replace(
        greedy,
        temperature=_bounded(options.temperature),
        top_k=max(options.top_k or 0, 0),
        top_p=top_p,
        typical_p=typical_p,
        seed=secrets.randbits(64) if options.seed is None else options.seed & MAX_SEED,
    )


def _probability_mass(field: str, value: float | None, dialect: Dialect) -> float:
    if value is None or (value == 1 and dialect.accepts_open_filters):
        return 1.0
    if not 0 < value < 1:
        raise _broken(field, f"> 0.0 and {'<=' if dialect.accepts_open_filters else '<'} 1.0", value)
    return _bounded(value)


def _bounded(factor: float) -> float:
    return min(max(factor, _SMALLEST_FACTOR), _LARGEST_FACTOR)


def _check_range(field: str, value: float | None, lowest: int, highest: int, flag: str = "") -> None:
    if value is not None and not lowest <= value <= highest:
        raise _broken(field, f">= {lowest} and <= {highest}", value, flag)


def _broken(field: str, rule: str, given: float, flag: str = "") -> ValidationError:
    return ValidationError(f"`{field}` must be {rule}. Given: {given}" + (f" ({flag})" if flag else ""))
