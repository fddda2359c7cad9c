"""A prompt and its options, checked once and turned into a request that the engine can trust."""

import math
import secrets
from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from tgi_protocol.config import Config
from tgi_protocol.errors import ValidationError
from tgi_protocol.messages import MAX_BIASED_TOKENS, EngineInfo, Request, Sampling
from tgi_text.chat import Chat, ChatWriter
from tgi_text.grammar import compile_grammar
from tgi_text.id_text import parse_ids
from tgi_text.images import SeenImage, place_images, salt_of, with_images
from tgi_text.options import Dialect, Grammar, Options
from tgi_text.tokenizer import TextTokenizer, require_unicode
from tgi_text.tools.call_syntax import CallSyntax
from tgi_text.tools.offer import ToolError

MAX_STOP_CHARACTERS = 1024
MAX_TOP_K = 2**31 - 1
MAX_SEED = 2**64 - 1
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
    keep_stop: bool = False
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

    @classmethod
    def for_engine(cls, info: EngineInfo, config: Config) -> "Validator":
        files = info.tokenizer
        limits = Limits(
            vocab_size=info.vocab_size,
            max_input_tokens=info.max_input_tokens,
            max_total_tokens=info.max_total_tokens,
            max_stop_sequences=config.max_stop_sequences,
            max_top_n_tokens=config.max_top_n_tokens,
            ignore_eos=config.text_generation_server_ignore_eos_token,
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
    ) -> ValidRequest:
        sampling = self._with_biases(_sampling(options, dialect), options.logit_bias or {})
        if options.max_new_tokens is not None and options.max_new_tokens < dialect.min_new_tokens:
            raise _broken(dialect.length_field, f">= {dialect.min_new_tokens}", options.max_new_tokens)
        self._check_stops(options.stop, dialect)
        _check_range(dialect.top_n_field, options.top_n_tokens, 0, self.limits.max_top_n_tokens)
        text, ids = self._read_prompt(prompt, options.truncate, dialect, images)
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
            grammar=self._compile(options.grammar, call_syntax),
            images=tuple(place_images(ids, images, self._image_id)) if images else (),
            cache_salt=salt_of(images),
        )
        return ValidRequest(
            request=request,
            prompt_text=text,
            stop=options.stop,
            keep_stop=dialect.keep_stop,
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

    def _compile(self, grammar: Grammar | None, call_syntax: CallSyntax | None) -> str | None:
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

    def _check_stops(self, stops: Sequence[str], dialect: Dialect) -> None:
        if stops and dialect.text_is_ids:
            raise ValidationError("`stop` needs text, and SKIP_TOKENIZER_IN_TGI is set: leave it out")
        if len(stops) > self.limits.max_stop_sequences:
            raise _broken("stop", f"at most {self.limits.max_stop_sequences} stop sequences", len(stops))
        for stop in stops:
            if not 1 <= len(stop) <= MAX_STOP_CHARACTERS:
                raise _broken("stop", f"strings of 1 to {MAX_STOP_CHARACTERS} characters", len(stop))
            require_unicode(stop, "`stop`")

    def _read_prompt(
        self, prompt: Prompt, truncate: int | None, dialect: Dialect, images: Sequence[SeenImage]
    ) -> tuple[str | None, Sequence[int]]:
        field = dialect.prompt_field
        if not isinstance(prompt, Chat) and len(prompt) == 0:
            raise ValidationError(f"`{field}` cannot be empty")
        _check_range("truncate", truncate, 1, self.limits.max_input_tokens)
        text, ids = self._tokenize(prompt, dialect, is_cut=truncate is not None)
        if not ids:
            raise ValidationError(f"`{field}` cannot be empty, and this text has no tokens")
        if images:
            ids = with_images(ids, images, self._image_id, self.limits.image_token)
        if truncate is not None:
            ids = ids[-truncate:]
        # Text is checked too: a tokenizer can have added tokens that the model has no embedding for.
        for token_id in (min(ids), max(ids)):
            if not 0 <= token_id < self.limits.vocab_size:
                raise _broken(field, f"tokens with ids from 0 to {self.limits.vocab_size - 1}", token_id)
        return text, ids

    def _tokenize(self, prompt: Prompt, dialect: Dialect, is_cut: bool) -> tuple[str | None, Sequence[int]]:
        if not isinstance(prompt, str | Chat):
            return None, prompt
        if isinstance(prompt, str) and dialect.text_is_ids:
            return prompt, parse_ids(prompt, dialect.prompt_field)
        text = prompt if isinstance(prompt, str) else self.chat_writer.render(prompt)
        if not is_cut:
            self._refuse_by_its_start(text, dialect.prompt_field)
        return text, self.tokenizer.encode(text, add_special_tokens=isinstance(prompt, str))

    def _refuse_by_its_start(self, text: str, field: str) -> None:
        """Counting all of a huge text would take seconds, and hundreds of megabytes."""
        limit = self.limits.max_input_tokens
        length = max(_ALWAYS_COUNTED_CHARACTERS // 2, _AMPLE_CHARACTERS_A_TOKEN * limit)
        if len(text) > 2 * length:
            count = len(self.tokenizer.encode(text[:length])) - _TOKENS_THAT_A_CUT_MAY_ADD
            if count > limit:
                raise ValidationError(f"`{field}` must have at most {limit} tokens. Given: more than {count}")

    def _allowance(self, prompt_tokens: int, max_new_tokens: int | None, dialect: Dialect) -> int:
        prompt, length = f"`{dialect.prompt_field}`", f"`{dialect.length_field}`"
        room = self.limits.max_total_tokens - prompt_tokens
        problems = []
        if max_new_tokens is not None and max_new_tokens > room:
            problems.append(
                f"{prompt} tokens + {length} must be <= {self.limits.max_total_tokens}. "
                f"Given: {prompt_tokens} {prompt} tokens and {max_new_tokens} {length}"
            )
        if prompt_tokens > self.limits.max_input_tokens:
            problems.append(
                f"{prompt} must have at most {self.limits.max_input_tokens} tokens. Given: {prompt_tokens}"
            )
        if problems:
            raise ValidationError(". ".join(problems))
        if max_new_tokens is not None:
            return max_new_tokens
        return min(room, NEW_TOKENS_WITHOUT_EOS) if self.limits.ignore_eos else room


def _grammar_obstacle(info: EngineInfo, config: Config) -> str | None:
    if config.disable_grammar_support:
        return "the server runs with --disable-grammar-support"
    return None if info.tokenizer.eos_ids else "the model names no end token to finish a grammar with"


def _sampling(options: Options, dialect: Dialect) -> Sampling:
    # Each comparison is written so that NaN fails it.
    if not 0 <= options.temperature < math.inf:
        raise _broken("temperature", "finite and >= 0", options.temperature)
    repetition_penalty = 1.0 if options.repetition_penalty is None else options.repetition_penalty
    if not 0 < repetition_penalty < math.inf:
        raise _broken("repetition_penalty", "finite and strictly positive", repetition_penalty)
    _check_range("frequency_penalty", options.frequency_penalty, -2, 2)
    _check_range("presence_penalty", options.presence_penalty, -2, 2)
    top_p = _probability_mass("top_p", options.top_p, dialect)
    typical_p = _probability_mass("typical_p", options.typical_p, dialect)
    _check_range("top_k", options.top_k, -1 if dialect.accepts_open_filters else 1, MAX_TOP_K)
    _check_range("seed", options.seed, 0, MAX_SEED)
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
        seed=secrets.randbits(64) if options.seed is None else options.seed,
    )


def _probability_mass(field: str, value: float | None, dialect: Dialect) -> float:
    if value is None or (value == 1 and dialect.accepts_open_filters):
        return 1.0
    if not 0 < value < 1:
        raise _broken(field, f"> 0.0 and {'<=' if dialect.accepts_open_filters else '<'} 1.0", value)
    return _bounded(value)


def _bounded(factor: float) -> float:
    return min(max(factor, _SMALLEST_FACTOR), _LARGEST_FACTOR)


def _check_range(field: str, value: float | None, lowest: int, highest: int) -> None:
    if value is not None and not lowest <= value <= highest:
        raise _broken(field, f">= {lowest} and <= {highest}", value)


def _broken(field: str, rule: str, given: float) -> ValidationError:
    return ValidationError(f"`{field}` must be {rule}. Given: {given}")
