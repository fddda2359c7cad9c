"""Tokenizes texts and pairs for a pooling model as sentence-transformers does, and checks their lengths."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Literal, NamedTuple

from msgspec import Struct
from tokenizers import Tokenizer, normalizers

from tgi_server.frontend.sampling import invalid_value
from tgi_server.frontend.tokenizer import count_if_far_too_long
from tgi_server.protocol.errors import ContextLengthError, ValidationError, require_unicode
from tgi_server.protocol.pooling import Pooling, PoolingInfo, PoolingTask

TO_FIT = -1  # truncates to the model's limit
_TEXTS_PER_BATCH = 256

TextOrIds = str | Sequence[int]


class InputOptions(Struct, frozen=True, kw_only=True):
    """How the inputs of one request become tokens."""

    prompt_name: str | None = None
    add_special_tokens: bool = True
    truncate: int | None = None  # to this many tokens, or `TO_FIT`
    truncation_side: Literal["left", "right"] = "right"  # which is cut off
    max_document_tokens: int | None = None  # cuts the second text of a pair, before any other truncation
    checks_ids: bool = False  # ids are refused unless they show that they are from the model's tokenizer


class Wording(NamedTuple):
    """How an entry point's errors name an input, and tell how to have it truncated."""

    input: str  # has a place for the index
    truncation: str = "set `truncate_prompt_tokens` to -1"
    indices: Sequence[int] = ()  # the user's, if they are not the inputs' own

    def name(self, index: int) -> str:
        return self.input.format(self.indices[index] if self.indices else index)


class PoolingInput(NamedTuple):
    ids: tuple[int, ...]
    pooling: Pooling


class _Template:
    """The special tokens that a tokenizer puts around one text or two, and the type ids of all parts.

    Joining ids here, and not in the tokenizer, lets a query be tokenized once for all its documents. The
    tokenizer's own truncation would also build every pairing of the pieces that it cuts off.
    """

    def __init__(self, tokenizer: Tokenizer, texts: int, *, add_special_tokens: bool) -> None:
        sample = tokenizer.encode("a", "a" if texts == 2 else None, add_special_tokens=add_special_tokens)
        self.special_ids: list[list[int]] = [[] for _ in range(texts + 1)]  # before, between and after
        self._special_types = [bytearray() for _ in range(texts + 1)]
        self._text_types = [b""] * texts
        gap = 0
        for token_id, type_id, text in zip(sample.ids, sample.type_ids, sample.sequence_ids, strict=True):
            if text is None:
                self.special_ids[gap].append(token_id)
                self._special_types[gap].append(type_id)
            else:
                self._text_types[text], gap = bytes([type_id]), text + 1
        self.length = sum(map(len, self.special_ids))
        self._has_types = any(sample.type_ids)

    def join(self, parts: Sequence[Sequence[int]]) -> tuple[tuple[int, ...], bytes]:
        """Returns the ids, and the type ids unless they are all 0."""
        ids, types = [*self.special_ids[0]], bytes(self._special_types[0])
        for at, part in enumerate(parts):
            ids += [*part, *self.special_ids[at + 1]]
            types += self._text_types[at] * len(part) + self._special_types[at + 1]
        return tuple(ids), types if self._has_types else b""

    def text_within(self, ids: Sequence[int]) -> Sequence[int] | None:
        """Returns the ids without the special tokens around them, or None if they have none."""
        before, after = self.special_ids
        end = len(ids) - len(after)
        is_wrapped = 0 < self.length <= len(ids) and [*ids[: len(before)], *ids[end:]] == before + after
        return ids[len(before) : end] if is_wrapped else None


class InputEncoder:
    """Turns texts into the inputs of one pooling model. Threads may share it."""

    def __init__(self, task: PoolingTask, info: PoolingInfo) -> None:
        self.tokenizer = tokenizer = Tokenizer.from_str(info.tokenizer_json)
        tokenizer.no_truncation()
        tokenizer.no_padding()
        if info.lowercases:
            others = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
            tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *others])
        self._task = task
        self._info = info
        self._template = cache(lambda texts, adds: _Template(tokenizer, texts, add_special_tokens=adds))

    def encode(
        self, inputs: Sequence[Sequence[TextOrIds]], options: InputOptions, wording: Wording
    ) -> list[PoolingInput]:
        """Encodes every input or refuses them all. An input is a text, a pair of texts, or token ids."""
        prompt, encoded = self._prompt(options.prompt_name), []
        skipped = 0 if self._info.pools_prompt or not prompt else self._prompt_length(prompt, options)
        known: dict[str, list[int]] = {}
        for start in range(0, len(inputs), _TEXTS_PER_BATCH):
            batch = inputs[start : start + _TEXTS_PER_BATCH]
            known = self._tokenize(batch, start, prompt, known, options, wording)
            for index, (first, *others) in enumerate(batch, start):
                name = wording.name(index)
                if isinstance(first, str):
                    parts = [known[prompt + first], *(known[str(text)] for text in others)]
                    template = self._template(len(parts), options.add_special_tokens)
                    encoded.append(self._fit(name, parts, template, skipped, options, wording))
                else:
                    ids, template = self._read_ids(name, first, options)
                    encoded.append(self._fit(name, [ids], template, 0, options, wording))
        return encoded

    def _prompt(self, name: str | None) -> str:
        prompts = self._info.prompts
        if name is None:
            return prompts.get(self._info.default_prompt_name or "", "")
        if name in prompts:
            return prompts[name]
        if prompts:
            raise ValidationError(f"`prompt_name` must be one of the model's prompts: {', '.join(prompts)}")
        raise ValidationError(
            "`prompt_name` cannot be used, as the model's files name no prompts: put the prefix in the text"
        )

    def _prompt_length(self, prompt: str, options: InputOptions) -> int:
        before = self._template(1, options.add_special_tokens).special_ids[0]
        return len(before) + len(self._ids([prompt])[0])

    def _ids(self, texts: Sequence[str]) -> list[list[int]]:
        return [each.ids for each in self.tokenizer.encode_batch_fast(texts, add_special_tokens=False)]

    def _tokenize(
        self,
        batch: Sequence[Sequence[TextOrIds]],
        start: int,
        prompt: str,
        known: dict[str, list[int]],
        options: InputOptions,
        wording: Wording,
    ) -> dict[str, list[int]]:
        """Returns the ids of the batch's texts. A `known` one, such as a query, is not read again."""
        found: dict[str, list[int]] = {}
        new: dict[str, None] = {}
        limit = self._info.max_tokens
        for index, parts in enumerate(batch, start):
            for text in _texts(prompt, parts):
                if text in known:
                    found[text] = known[text]
                elif text not in new:
                    new[text], name = None, wording.name(index)
                    require_unicode(text, name)
                    if options.truncate is None and (
                        count := count_if_far_too_long(text, limit, lambda head: self._ids([head])[0])
                    ):
                        raise self._too_long(name, f"more than {count}", wording)
        return found | dict(zip(new, self._ids(list(new)), strict=True))

    def _read_ids(
        self, name: str, ids: Sequence[int], options: InputOptions
    ) -> tuple[Sequence[int], _Template]:
        """Returns a template that leaves the ids as they are, and what of them may be truncated."""
        if options.prompt_name is not None:
            raise ValidationError(f"`prompt_name` needs text, and {name} is token ids: leave it out")
        if (text := (usual := self._template(1, True)).text_within(ids)) is not None:
            return text, usual
        if options.checks_ids and ids:
            raise ValidationError(
                f"{name} is token ids that may be another tokenizer's, as this model's special tokens are "
                "not around them. Send text: in LangChain's OpenAIEmbeddings, set "
                "check_embedding_ctx_length=False. If the ids are this model's, set `add_special_tokens` "
                "to false"
            )
        return ids, self._template(1, False)

    def _fit(
        self,
        name: str,
        parts: Sequence[Sequence[int]],
        template: _Template,
        skipped: int,
        options: InputOptions,
        wording: Wording,
    ) -> PoolingInput:
        lengths, limit = list(map(len, parts)), self._info.max_tokens
        if options.max_document_tokens is not None:
            lengths[-1] = min(lengths[-1], options.max_document_tokens)
        if options.truncate is not None:
            lowest = template.length + len(parts)
            if options.truncate != TO_FIT and not lowest <= options.truncate <= limit:
                rule = f"from {lowest} to {limit}, or -1 for the model's limit"
                raise invalid_value("truncate_prompt_tokens", rule, options.truncate)
            room = (limit if options.truncate == TO_FIT else options.truncate) - template.length
            lengths = _longest_first(lengths, room)
        elif (count := sum(lengths) + template.length) > limit:
            raise self._too_long(name, str(count), wording)
        keeps_start = options.truncation_side == "right"
        ids, type_ids = template.join(
            [
                part[:length] if keeps_start else part[len(part) - length :]
                for part, length in zip(parts, lengths, strict=True)
            ]
        )
        if len(ids) <= skipped:
            raise ValidationError(f"{name} cannot be empty: it has no tokens of its own")
        # Text is checked too: a tokenizer can have added tokens that the model has no embedding for.
        for token_id in (min(ids), max(ids)):
            if not 0 <= token_id < self._info.vocab_size:
                raise ValidationError(
                    f"{name} must have token ids from 0 to {self._info.vocab_size - 1}. Given: {token_id}"
                )
        return PoolingInput(ids, Pooling(self._task, type_ids, skipped))

    def _too_long(self, name: str, count: str, wording: Wording) -> ContextLengthError:
        return ContextLengthError(
            f"{name} must have at most {self._info.max_tokens} tokens. Given: {count}. "
            f"Split the text, or {wording.truncation} to cut it"
        )


def _texts(prompt: str, parts: Sequence[TextOrIds]) -> Iterator[str]:
    for at, part in enumerate(parts):
        if isinstance(part, str):
            yield part if at else prompt + part


def _longest_first(lengths: list[int], room: int) -> list[int]:
    """Cuts the longer text of a pair, and both to half of the room if that is not enough."""
    if len(lengths) == 1:
        return [min(lengths[0], room)]
    shorter = min(*lengths, room // 2)
    longer = min(max(lengths), room - shorter)
    return [longer, shorter] if lengths[0] > lengths[1] else [shorter, longer]
