"""The arguments and results of `LLM.embed`, `LLM.score` and `LLM.answer`. The first two follow vLLM's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from tgi_server.entrypoints.llm.prompts import listed_prompts, read_prompt
from tgi_server.frontend.chat.renderer import Chat
from tgi_server.frontend.image_fetcher import MarkedPrompt
from tgi_server.frontend.pooling.inputs import TO_FIT, InputOptions, TextOrIds
from tgi_server.frontend.pooling.tasks import Pair, paired
from tgi_server.protocol.errors import ValidationError


class PoolingParams(msgspec.Struct, kw_only=True):
    """What to make of a pooling model's result. A field that is None follows the checkpoint."""

    dimensions: int | None = None
    normalize: bool | None = None
    use_activation: bool | None = None  # False leaves an embedding unnormalized, and a score as its logit
    truncate_prompt_tokens: int | None = None

    def clone(self) -> "PoolingParams":
        """Returns a copy, whose fields have been checked."""
        return _convert(msgspec.structs.asdict(self), PoolingParams)

    @property
    def normalizes(self) -> bool | None:
        return self.use_activation if self.normalize is None else self.normalize


@dataclass(frozen=True)
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass(frozen=True)
class ScoringOutput:
    score: float


@dataclass(frozen=True, kw_only=True)
class _PoolingRequestOutput:
    prompt_token_ids: list[int]
    request_id: str = field(default="", compare=False)
    num_cached_tokens: int = 0
    finished: bool = True


@dataclass(frozen=True, kw_only=True)
class EmbeddingRequestOutput(_PoolingRequestOutput):
    outputs: EmbeddingOutput


@dataclass(frozen=True, kw_only=True)
class ScoringRequestOutput(_PoolingRequestOutput):
    outputs: ScoringOutput


class _TokenizerArguments(msgspec.Struct, forbid_unknown_fields=True):
    """What vLLM's `tokenization_kwargs` may hold."""

    truncate_prompt_tokens: int | None = None
    truncation: bool | Literal["longest_first"] = False
    max_length: int | None = None
    truncation_side: Literal["left", "right"] = "right"
    add_special_tokens: bool = True


def read_input_options(
    params: Sequence[PoolingParams], truncate: Any, tokenization: Mapping[str, Any] | None, prompt_name: Any
) -> InputOptions:
    """Reads each of the places in which one release of vLLM or another takes the truncation."""
    arguments = _convert(tokenization or {}, _TokenizerArguments)
    if arguments.max_length is not None and not arguments.truncation:
        raise ValidationError('`max_length` needs "truncation": True in `tokenization_kwargs`')
    asked = {each.truncate_prompt_tokens for each in params}
    for_all = {
        _convert({"truncate_prompt_tokens": truncate}, _TokenizerArguments).truncate_prompt_tokens,
        arguments.truncate_prompt_tokens,
        (arguments.max_length or TO_FIT) if arguments.truncation else None,
    } - {None}
    if len(lengths := (asked - {None}) | for_all if for_all else asked) > 1:
        raise ValidationError("`truncate_prompt_tokens` must be the same for all prompts of a call")
    fields = {
        "prompt_name": prompt_name,
        "truncate": next(iter(lengths), None),
        "truncation_side": arguments.truncation_side,
        "add_special_tokens": arguments.add_special_tokens,
    }
    return _convert(fields, InputOptions)


def read_inputs(prompts: Any) -> list[TextOrIds]:
    inputs: list[TextOrIds] = []
    for index, given in enumerate(listed_prompts(prompts)):
        try:
            prompt = read_prompt(given)
        except ValidationError as error:
            raise ValidationError(f"Prompt {index}: {error}") from None
        if isinstance(prompt, MarkedPrompt | Chat):
            raise ValidationError(f"Prompt {index}: a pooling model takes no images")
        inputs.append(prompt)
    return inputs


def read_text_pairs(firsts: Any, seconds: Any) -> list[Pair]:
    sides = [read_inputs(firsts), read_inputs(seconds)]
    texts = [[each for each in side if isinstance(each, str)] for side in sides]
    if texts != sides:
        raise ValidationError("`score` takes texts, and not token ids")
    return paired(texts[0], texts[1], "the two lists of texts")


def read_questions(questions: Any, contexts: Any) -> list[Pair]:
    sides = [[each] if isinstance(each, str) else list(each) for each in (questions, contexts)]
    return paired(sides[0], sides[1], "`questions` and `contexts`")


def _convert(fields: Mapping[str, Any], kind: Any) -> Any:
    # numpy's and torch's numbers are taken as plain ones.
    plain = {name: value.tolist() if hasattr(value, "tolist") else value for name, value in fields.items()}
    try:
        return msgspec.convert(plain, kind)
    except msgspec.ValidationError as error:
        raise ValidationError(str(error).replace("`$.", "`")) from None
