"""The bodies of /v1/responses. A null field is an absent one."""

from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType

from tgi_server.entrypoints.http.openai.schema import ErrorDetail
from tgi_server.frontend.sampling import SamplingFields


class ItemPart(Struct, omit_defaults=True):
    """A part of an item's content. Its `type` decides which of the other fields it has."""

    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    detail: str | None = None
    annotations: list[Any] | None = None
    logprobs: list[Any] | None = None


class Item(Struct, omit_defaults=True):
    """An item of the input or the output. Its `type` decides which of the other fields it has."""

    type: str | None = None  # a message or a reference may leave it out
    id: str | None = None
    status: str | None = None
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: str | list[ItemPart] | None = None
    # Reasoning.
    summary: list[ItemPart] | None = None
    encrypted_content: str | None = None
    # A call, or its output.
    call_id: str | None = None
    namespace: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: str | list[ItemPart] | None = None


class ResponseTool(Struct, omit_defaults=True):
    """A function, or a namespace of functions."""

    type: str
    name: str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    tools: "list[ResponseTool] | None" = None


class ResponseToolChoice(Struct, omit_defaults=True):
    type: str
    name: str | None = None
    namespace: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: "list[ResponseToolChoice] | None" = None


class TextFormat(Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class TextConfig(Struct):
    format: TextFormat | None = None
    verbosity: Literal["low", "medium", "high"] | None = None


class ReasoningConfig(Struct):
    effort: str | None = None
    summary: str | None = None
    mode: str | None = None


class ResponsesRequest(SamplingFields, frozen=True, kw_only=True):
    model: str | None = None
    input: str | list[Item] | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    stream: bool | None = None
    max_output_tokens: int | None = None
    tools: list[ResponseTool] | None = None
    tool_choice: Literal["auto", "none", "required"] | ResponseToolChoice | None = None
    parallel_tool_calls: bool | None = None
    text: TextConfig | None = None
    reasoning: ReasoningConfig | None = None
    include: list[str] | None = None
    top_logprobs: int | None = None
    truncation: Literal["auto", "disabled"] | None = None
    metadata: dict[str, str] | None = None
    # vLLM's.
    stop: str | tuple[str, ...] | None = None
    ignore_eos: bool | None = None
    thinking_token_budget: int | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    cache_salt: str | None = None
    priority: int | None = None
    # Read only to be refused.
    background: bool | None = None
    conversation: Any = None
    prompt: Any = None
    context_management: Any = None


class InputTokensDetails(Struct):
    cached_tokens: int
    cache_write_tokens: int = 0


class OutputTokensDetails(Struct):
    reasoning_tokens: int


class ResponseUsage(Struct):
    input_tokens: int
    input_tokens_details: InputTokensDetails
    output_tokens: int
    output_tokens_details: OutputTokensDetails
    total_tokens: int


class IncompleteDetails(Struct):
    reason: str = "max_output_tokens"


class ResponseError(Struct):
    message: str
    code: str = "server_error"


class ResponseObject(Struct, kw_only=True):
    id: str
    object: str = "response"
    created_at: int
    completed_at: int | None = None
    status: Literal["in_progress", "completed", "incomplete", "failed"] = "in_progress"
    incomplete_details: IncompleteDetails | None = None
    error: ResponseError | None = None
    model: str
    output: list[Item] = []
    usage: ResponseUsage | None = None
    # The rest repeat the request.
    instructions: str | None
    previous_response_id: str | None
    store: bool
    max_output_tokens: int | None
    tools: list[ResponseTool]
    tool_choice: str | ResponseToolChoice
    parallel_tool_calls: bool
    text: TextConfig
    reasoning: ReasoningConfig
    temperature: float | None
    top_p: float | None
    top_logprobs: int
    metadata: dict[str, str]
    truncation: str = "disabled"
    background: bool = False


class EventTopLogprob(Struct):
    token: str
    logprob: float


class EventLogprob(EventTopLogprob):
    """A token's log-probability in an event, where unlike in an item it has no `bytes`."""

    top_logprobs: list[EventTopLogprob]


class ResponseEvent(Struct, omit_defaults=True):
    """An event of a stream. Its `type` decides which of the other fields it has."""

    type: str
    sequence_number: int
    response: ResponseObject | None = None
    item_id: str | None = None
    output_index: int | None = None
    content_index: int | None = None
    item: Item | None = None
    part: ItemPart | None = None
    delta: str | None = None
    text: str | None = None
    logprobs: list[EventLogprob] | None = None
    name: str | None = None
    arguments: str | None = None
    # A failure. OpenAI's types have the first three, and its client raises on the last.
    code: str | None = None
    message: str | None = None
    param: str | UnsetType | None = UNSET
    error: ErrorDetail | None = None


class ItemList(Struct):
    data: list[Item]
    first_id: str
    last_id: str
    has_more: bool
    object: str = "list"


class InputTokens(Struct):
    input_tokens: int
    object: str = "response.input_tokens"


class DeletedResponse(Struct):
    id: str
    object: str = "response"
    deleted: bool = True
