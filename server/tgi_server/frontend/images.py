"""Extracts the images from a prompt, and expands their markers into image tokens."""

import base64
import hashlib
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from urllib.parse import unquote_to_bytes

from msgspec.structs import replace

from tgi_server.frontend.chat.renderer import Chat
from tgi_server.protocol.errors import ValidationError
from tgi_server.protocol.messages import NO_IMAGES, Image

# TGI's prompts embed images as Markdown. Excluding brackets keeps the search linear in the text's length.
_MARKDOWN_IMAGE = re.compile(r"!\[\]\(([^()]*)\)")


class TokenizedImage(NamedTuple):
    """An image file that the engine has inspected, and its tokens."""

    data: bytes
    token_ids: Sequence[int]  # the tokens that replace its marker in the prompt
    columns: int = 0  # as in `ImageTokens`


def extract_images(prompt: Any, marker: str, refusal: str = NO_IMAGES) -> tuple[Any, list[Any]]:
    """Returns the prompt with `marker` in place of each image, and the images' sources.

    A text-only model has an empty marker. Markdown then stays text, and an image part gets `refusal`.
    """
    if isinstance(prompt, str) and marker:
        pieces = _MARKDOWN_IMAGE.split(prompt)
        return marker.join(pieces[::2]), pieces[1::2]
    if not isinstance(prompt, Chat):
        return prompt, []
    sources: list[Any] = []

    def parts(content: list[dict[str, Any]], index: int) -> Iterator[dict[str, Any]]:
        for part in content:
            if part["type"] == "text":
                yield part
                continue
            if not marker:
                raise ValidationError(
                    f"`messages[{index}].content` must be text. Given: a part of type `image_url`, "
                    f"and {refusal}"
                )
            sources.append(part["image_url"]["url"])
            # A template that accepts parts reads the type, and any other gets the marker as text.
            yield {"type": "image", "text": marker}

    messages = [
        {**message, "content": list(parts(content, index))}
        if isinstance(content := message.get("content"), list)
        else message
        for index, message in enumerate(prompt.messages)
    ]
    return replace(prompt, messages=messages), sources


def check_image_count(sources: Sequence[Any], max_images: int) -> None:
    if len(sources) > max_images:
        raise ValidationError(
            f"a prompt must have at most {max_images} images (--max-images). Given: {len(sources)}"
        )


def read_data_url(url: str) -> bytes:
    """Decodes an RFC 2397 data URL: percent-encoded, or in either base64 alphabet, wrapped or unpadded."""
    header, _, content = url.partition(",")
    try:
        data = unquote_to_bytes(content)
        if header.rpartition(";")[2].strip().lower() != "base64":
            return data
        digits = b"".join(data.split()).rstrip(b"=")
        # Without `validate`, any other character would be skipped, and the image read wrongly.
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), altchars=b"-_", validate=True)
    except ValueError:
        raise ValidationError("its data: URL must be in base64, as in data:image/png;base64,...") from None


def expand_image_markers(
    ids: Sequence[int], images: Sequence[TokenizedImage], marker_id: int, marker: str
) -> list[int]:
    """Returns the ids with each image's marker replaced by that image's tokens."""
    if (count := ids.count(marker_id)) != len(images):
        raise ValidationError(
            f"the prompt has {len(images)} images, and {marker} {count} times: that marker cannot also be in "
            "the text, and an image must be in a turn where the chat template shows it"
        )
    remaining = iter(images)
    return [
        each
        for token_id in ids
        for each in (next(remaining).token_ids if token_id == marker_id else (token_id,))
    ]


def locate_images(ids: Sequence[int], images: Sequence[TokenizedImage], marker_id: int) -> Iterator[Image]:
    """Yields each image with the positions of its placeholder tokens in the expanded prompt."""
    positions = [position for position, token_id in enumerate(ids) if token_id == marker_id]
    counts = [image.token_ids.count(marker_id) for image in images]
    for image, count in zip(images, counts, strict=True):
        yield Image(data=image.data, places=tuple(positions[:count]), columns=image.columns)
        del positions[:count]


def image_cache_salt(images: Sequence[TokenizedImage]) -> str:
    """Returns a prefix cache salt, since two images of one size have the same tokens but not the same KV."""
    return "".join(hashlib.sha256(image.data).hexdigest() for image in images)
