"""Checks the input items of a Responses request, and gives each the one form in which it is stored."""

from collections.abc import Callable, Iterator

from msgspec.structs import replace

from tgi_server.entrypoints.http.blocks import decode_thinking
from tgi_server.entrypoints.http.errors import NotStoredError
from tgi_server.entrypoints.http.openai.responses.schema import Item, ItemPart
from tgi_server.entrypoints.http.turns import unsupported_type
from tgi_server.protocol.errors import ValidationError

FindItem = Callable[[str], Item | None]  # returns the stored item that has an id


def read_items(given: str | list[Item] | None, find: FindItem) -> Iterator[Item]:
    """Yields the input as items whose content is a list of parts, with each reference resolved."""
    items = [Item(role="user", content=given)] if isinstance(given, str) else given or ()
    for index, item in enumerate(items):
        yield _read_item(item, f"input[{index}]", find)


def _read_item(item: Item, field: str, find: FindItem) -> Item:
    is_reference = item.id is not None and item.role is None and item.content is None
    match kind := item.type or ("item_reference" if is_reference else "message"):
        case "message":
            _require(item, field, "role", "content")
            content = _parts(item.content, f"{field}.content", is_output=item.role == "assistant")
            return Item(kind, status="completed", role=item.role, content=content)
        case "function_call":
            _require(item, field, "call_id", "name")
            return replace(item, status="completed", arguments=item.arguments or "")
        case "function_call_output":
            _require(item, field, "call_id", "output")
            output = item.output if isinstance(item.output, str) else _parts(item.output, f"{field}.output")
            return Item(kind, status="completed", call_id=item.call_id, output=output)
        case "reasoning":
            return Item(kind, summary=[], content=[ItemPart("reasoning_text", _thinking(item, find))])
        case "item_reference":
            _require(item, field, "id")
            if (stored := find(item.id or "")) is None:
                raise NotStoredError(f"`{field}.id` names no stored item: send the item itself")
            return _read_item(stored, field, lambda _: None)
        case _:
            raise unsupported_type(
                field, kind, "a message, reasoning, a function call or a function's output"
            )


def _require(item: Item, field: str, *names: str) -> None:
    for name in names:
        if getattr(item, name) is None:
            raise ValidationError(f"`{field}.{name}` is required")


def _thinking(item: Item, find: FindItem) -> str:
    """Returns the fullest form of a reasoning item's text. Clients differ in what they send back."""
    if text := text_of(item.content) or decode_thinking(item.encrypted_content):
        return text
    stored = find(item.id) if item.id else None
    return text_of(stored.content if stored and stored.type == "reasoning" else item.summary)


def text_of(content: str | list[ItemPart] | None) -> str:
    return content if isinstance(content, str) else "\n\n".join(part.text or "" for part in content or ())


def _parts(content: str | list[ItemPart] | None, field: str, *, is_output: bool = False) -> list[ItemPart]:
    parts = [ItemPart("text", content)] if isinstance(content, str) else content or ()
    return [_part(part, f"{field}[{at}]", is_output) for at, part in enumerate(parts)]


def _part(part: ItemPart, field: str, is_output: bool) -> ItemPart:
    """Checks a part. An image's `detail` is ignored, as the model's processor chooses the size."""
    if part.type in ("input_text", "output_text", "text", "refusal"):
        if (text := part.refusal if part.type == "refusal" else part.text) is None:
            raise ValidationError(f"`{field}` of type `{part.type}` has no text")
        return ItemPart("output_text", text, annotations=[]) if is_output else ItemPart("input_text", text)
    if part.type != "input_image" or is_output:
        raise unsupported_type(field, part.type, "text" if is_output else "`input_text` or `input_image`")
    if part.image_url is None:
        raise ValidationError(f"`{field}` needs `image_url`, as `file_id` is not supported: send a data: URL")
    return ItemPart("input_image", image_url=part.image_url, detail="auto")
