"""What the routes of pooling models have in common: their limits, and how they start and reply."""

from collections.abc import Callable, Sequence, Sized
from typing import Any, Literal

from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response

from tgi_server.entrypoints.http.bodies import json_response, refuse_fields
from tgi_server.entrypoints.http.errors import BatchSizeError, BodyError
from tgi_server.entrypoints.http.responses import build_reply
from tgi_server.entrypoints.http.service import service_of
from tgi_server.frontend.pooling.call import PoolingCall
from tgi_server.frontend.pooling.inputs import InputOptions, TextOrIds
from tgi_server.frontend.pooling.tasks import Scored
from tgi_server.protocol.errors import ValidationError
from tgi_server.protocol.pooling import PoolingTask

MAX_INPUTS = 4096  # twice OpenAI's limit
_TOKENS_PER_REPLY_ITEM = 32  # an embedding takes about as long to write as this many tokens of an answer
_REFUSED = dict.fromkeys(("input_type", "instruction"), "send `prompt_name`, or put the prefix in the text")

Inputs = str | list[str | int | list[int]]


class PoolingBody(Struct, kw_only=True):
    """The fields of any request to a pooling model."""

    model: str | None = None
    priority: int | None = None
    prompt_name: str | None = None


class VllmBody(PoolingBody, kw_only=True):
    """The fields that vLLM adds to OpenAI's and Cohere's requests."""

    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    add_special_tokens: bool | None = None
    use_activation: bool | None = None
    # These are read only to be refused.
    input_type: str | None = None
    instruction: str | None = None

    def input_options(self) -> InputOptions:
        refuse_fields(self, _REFUSED)
        return InputOptions(
            prompt_name=self.prompt_name,
            add_special_tokens=self.add_special_tokens is not False,
            truncate=self.truncate_prompt_tokens,
            truncation_side=self.truncation_side or "right",
            checks_ids=self.add_special_tokens is not False,
        )


class PoolingUsage(Struct):
    prompt_tokens: int
    total_tokens: int

    @classmethod
    def of(cls, call: PoolingCall) -> "PoolingUsage":
        return cls(tokens := call.prompt_tokens, tokens)


def check_count(items: Sized, field: str) -> None:
    if not len(items):
        raise BodyError(400, f"`{field}` cannot be empty")
    if len(items) > MAX_INPUTS:
        raise BatchSizeError(f"`{field}` must have at most {MAX_INPUTS} items. Given: {len(items)}")


def listed_inputs(inputs: Inputs, field: str) -> list[TextOrIds]:
    """Returns a list of inputs, from one text, one list of token ids, or a list of either."""
    if isinstance(inputs, str):
        return [inputs]
    ids = [each for each in inputs if isinstance(each, int)]
    items: list[TextOrIds] = [each for each in inputs if not isinstance(each, int)]
    if ids and items:
        raise ValidationError(f"`{field}` must be a text, a list of token ids, or a list of either")
    check_count(items := [ids] if ids else items, field)
    return items


def new_call(request: Request, task: PoolingTask, body: PoolingBody) -> PoolingCall:
    service = service_of(request)
    service.ready_model()
    context = service.context(request)
    return PoolingCall(service.llm, task, context, model_name=body.model, priority=body.priority or 0)


def best_first(scores: Sequence[Scored]) -> list[tuple[int, float]]:
    """Returns each pair's index and score."""
    return sorted(enumerate(each.score for each in scores), key=lambda pair: -pair[1])


async def reply(call: PoolingCall, build: Callable[[], Any]) -> Response:
    headers = {"x-compute-tokens": str(call.prompt_tokens)}
    size = _TOKENS_PER_REPLY_ITEM * len(call.inputs)
    return await build_reply(size, lambda: json_response(build(), headers=headers))
