"""The bodies of the /v1 routes. A null field is an absent one."""

from collections.abc import Sequence
from typing import Any, Generic, Literal, TypeVar

from msgspec import UNSET, Struct, UnsetType

from tgi_server.frontend.structured_output.formats import OpenAIFields

ChoiceT = TypeVar("ChoiceT")


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None  # vLLM's


class SharedRequest(OpenAIFields, frozen=True, kw_only=True):
    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    max_tokens: int | None = None
    stop: str | tuple[str, ...] | None = None
    n: int | None = None
    best_of: int | None = None
    logit_bias: dict[str, float] | list[float] | None = None  # TGI's clients know only the list
    # Not OpenAI's.
    ignore_eos: bool | None = None
    watermark: bool | None = None
    adapter_id: str | None = None
    min_tokens: int | None = None
    allowed_token_ids: tuple[int, ...] | None = None
    bad_words: tuple[str, ...] | None = None
    stop_token_ids: tuple[int, ...] | None = None
    include_stop_str_in_output: bool | None = None
    truncate_prompt_tokens: int | None = None
    add_special_tokens: bool | None = None
    cache_salt: str | None = None
    priority: int | None = None
    use_beam_search: bool | None = None
    length_penalty: float | None = None
    skip_special_tokens: bool | None = None
    prompt_logprobs: int | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None


class ImageUrl(Struct):
    url: str
    detail: str | None = None


class ContentPart(Struct, omit_defaults=True):
    type: str
    text: str | None = None
    image_url: ImageUrl | None = None
    refusal: str | None = None
    thinking: "str | list[ContentPart] | None" = None  # Mistral's


class EarlierFunction(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None  # an object in TGI 2.3
    parameters: dict[str, Any] | None = None  # huggingface_hub's name for them


class EarlierCall(Struct):
    function: EarlierFunction
    id: str | int | None = None


class Message(Struct):
    role: str
    content: str | list[ContentPart] | None = None
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[EarlierCall] | None = None
    refusal: str | None = None
    # Clients send an earlier answer's thinking under one of these names.
    reasoning_content: str | None = None
    reasoning: str | None = None
    thinking: str | None = None
    # Read only to be refused.
    function_call: Any = None
    audio: Any = None


class FunctionName(Struct):
    name: str


class NamedTool(Struct):
    function: FunctionName | None = None


class AllowedTools(Struct):
    tools: list[NamedTool]
    mode: Literal["auto", "required"] = "auto"


class ToolChoice(NamedTool):
    allowed_tools: AllowedTools | None = None


class ReasoningSettings(Struct):
    effort: str | None = None
    max_tokens: int | None = None
    enabled: bool | None = None
    exclude: bool | None = None


class ThinkingSettings(Struct):
    type: Literal["enabled", "disabled", "adaptive"]
    budget_tokens: int | None = None


class ChatRequest(SharedRequest, frozen=True, kw_only=True):
    messages: list[Message]
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    tools: list[dict[str, Any]] | None = None  # as given, since templates print them whole
    tool_choice: str | ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    # TGI's.
    tool_prompt: str | None = None
    guideline: str | None = None
    # vLLM's.
    chat_template_kwargs: dict[str, Any] | None = None
    documents: list[dict[str, Any]] | None = None
    add_generation_prompt: bool | None = None
    echo: bool | None = None
    continue_final_message: bool | None = None
    thinking_token_budget: int | None = None
    include_reasoning: bool | None = None
    # The same settings, as clients send them to OpenRouter, to DeepSeek and to Qwen's own service.
    reasoning: ReasoningSettings | None = None
    thinking: ThinkingSettings | None = None
    enable_thinking: bool | None = None


class CompletionRequest(SharedRequest, frozen=True, kw_only=True):
    prompt: str | list[str | int | list[int]] | None  # null starts a new document
    echo: bool | None = None
    logprobs: int | None = None
    suffix: str | None = None  # read only to be refused


class PromptTokensDetails(Struct):
    cached_tokens: int


class CompletionTokensDetails(Struct):
    reasoning_tokens: int


class Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    # A stream's running usage has neither of these.
    prompt_tokens_details: PromptTokensDetails | UnsetType = UNSET
    completion_tokens_details: CompletionTokensDetails | UnsetType = UNSET


class RankedLogprob(Struct):
    logprob: float
    rank: int | None  # known only for the likeliest tokens
    decoded_token: str


PromptLogprobs = list[dict[int, RankedLogprob] | None]


class Envelope(Struct, Generic[ChoiceT]):
    """A whole reply, or one chunk of a stream."""

    id: str
    object: str
    created: int
    model: str
    system_fingerprint: str
    choices: list[ChoiceT]
    usage: Usage | None
    # vLLM's, for a chat. A completion has them in each choice.
    prompt_token_ids: Sequence[int] | UnsetType = UNSET
    prompt_logprobs: PromptLogprobs | UnsetType = UNSET


class BaseChoice(Struct, kw_only=True):
    """vLLM's fields in a choice."""

    stop_reason: str | int | UnsetType | None = UNSET  # once it has finished
    token_ids: list[int] | UnsetType = UNSET


class TopLogprob(Struct):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(Struct):
    content: list[TokenLogprob]


class CalledFunction(Struct):
    name: str
    arguments: str


class ToolCall(Struct):
    id: str
    function: CalledFunction
    type: str = "function"


class FunctionDelta(Struct, kw_only=True):
    name: str | UnsetType | None = UNSET  # only in a call's first delta
    arguments: str


class ToolCallDelta(Struct, kw_only=True):
    index: int
    id: str | UnsetType = UNSET  # only in a call's first delta
    type: str = "function"
    function: FunctionDelta


class AssistantMessage(Struct):
    role: str
    content: str | None
    tool_calls: list[ToolCall] | None = None
    # The thinking, if there is any. Clients read one name or the other.
    reasoning: str | UnsetType = UNSET
    reasoning_content: str | UnsetType = UNSET


class AssistantDelta(Struct, kw_only=True):
    role: str | UnsetType = UNSET  # only in a choice's first delta
    content: str | None
    # The text-generation client needs the key, and reads one call where others read a list.
    tool_calls: list[ToolCallDelta] | ToolCallDelta | None = None
    reasoning: str | UnsetType = UNSET
    reasoning_content: str | UnsetType = UNSET


class ChatChoice(BaseChoice):
    index: int
    message: AssistantMessage
    logprobs: ChatLogprobs | None
    finish_reason: str | None


class ChatDeltaChoice(BaseChoice):
    index: int
    delta: AssistantDelta
    logprobs: ChatLogprobs | None
    finish_reason: str | None


class CompletionLogprobs(Struct):
    tokens: list[str] = []
    token_logprobs: list[float | None] = []
    top_logprobs: list[dict[str, float] | None] = []
    text_offset: list[int] = []


class CompletionChoice(BaseChoice):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: str | None
    prompt_token_ids: Sequence[int] | UnsetType = UNSET
    prompt_logprobs: PromptLogprobs | UnsetType = UNSET


class ErrorDetail(Struct):
    message: str
    type: str
    param: str | None
    code: str | None
    http_status_code: int


class ErrorEnvelope(Struct):
    error: ErrorDetail
    error_type: str
