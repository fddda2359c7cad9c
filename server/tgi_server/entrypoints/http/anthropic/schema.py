"""The bodies of /v1/messages. A null field is an absent one, and `cache_control` is accepted anywhere."""

from typing import Any, Literal

from msgspec import Struct

from tgi_server.frontend.sampling import SamplingFields


class BlockSource(Struct):
    type: str
    media_type: str | None = None
    data: str | None = None
    url: str | None = None


class ContentBlock(Struct, omit_defaults=True):
    """A block of a request or a reply. Its `type` decides which of the other fields it has."""

    type: str
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    # A call.
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    # A result.
    tool_use_id: str | None = None
    content: "str | list[ContentBlock] | None" = None
    is_error: bool | None = None
    tool_name: str | None = None
    # An image or a document.
    source: BlockSource | str | None = None
    title: str | None = None
    context: str | None = None
    citations: dict[str, Any] | list[Any] | None = None


class MessagesTool(Struct):
    type: str | None = None
    name: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: list[dict[str, Any]] | None = None
    strict: bool | None = None


class MessagesToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingConfig(Struct):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    budget_tokens: int | None = None
    display: str | None = None


class JsonOutputFormat(Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(Struct):
    effort: str | None = None
    format: JsonOutputFormat | None = None


class InputMessage(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[ContentBlock]
    output_config: OutputConfig | None = None  # its `effort` holds from this message on


class ContextEdit(Struct):
    type: str
    keep: Any = None


class ContextManagement(Struct):
    edits: list[ContextEdit] | None = None


class CountTokensRequest(SamplingFields, frozen=True, kw_only=True):
    messages: list[InputMessage]
    model: str | None = None
    system: str | list[ContentBlock] | None = None
    tools: list[MessagesTool] | None = None
    tool_choice: MessagesToolChoice | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig | None = None
    output_format: JsonOutputFormat | None = None  # the earlier name of `output_config.format`
    context_management: ContextManagement | None = None
    max_tokens: int | None = None
    # vLLM's.
    chat_template_kwargs: dict[str, Any] | None = None
    cache_salt: str | None = None
    priority: int | None = None
    # Read only to be refused.
    container: Any = None
    mcp_servers: Any = None
    compaction: Any = None
    thread: Any = None
    resumption: Any = None


class MessagesRequest(CountTokensRequest, frozen=True, kw_only=True):
    max_tokens: int
    stop_sequences: tuple[str, ...] | None = None
    stream: bool | None = None


class TokenCount(Struct):
    input_tokens: int


class ThinkingTokens(Struct):
    thinking_tokens: int


class MessageUsage(Struct):
    input_tokens: int  # those that were not read from the cache
    cache_read_input_tokens: int
    output_tokens: int
    output_tokens_details: ThinkingTokens
    cache_creation_input_tokens: int = 0


class OutputMessage(Struct):
    id: str
    model: str
    content: list[ContentBlock]
    stop_reason: str | None
    stop_sequence: str | None
    usage: MessageUsage
    type: str = "message"
    role: str = "assistant"


class MessageEvent(Struct, omit_defaults=True):
    """An event of a stream. Its `type` decides which of the other fields it has."""

    type: str
    message: OutputMessage | None = None
    index: int | None = None
    content_block: ContentBlock | None = None
    delta: dict[str, str | None] | None = None
    usage: MessageUsage | None = None
