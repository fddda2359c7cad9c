"""Converts a Pillow image of any mode to upright RGB."""

import numpy as np
import PIL.Image
import PIL.ImageOps


def to_upright_rgb(image: PIL.Image.Image) -> PIL.Image.Image:
    """Applies the EXIF orientation, and lays any transparency over white, as transformers 5 does.

    `transformers.image_transforms.convert_to_rgb` will not do: in transformers 4 it drops the transparency.
    """
    image = PIL.ImageOps.exif_transpose(image) or image
    if image.mode.startswith(("I", "F")):
        image = _to_eight_bits(image)
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    # Pillow converts premultiplied grey only to its plain form.
    colours = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
    background = PIL.Image.new("RGB", image.size, "white")
    background.paste(colours, mask=colours)
    return background


def _to_eight_bits(image: PIL.Image.Image) -> PIL.Image.Image:
    """Scales 16-bit or 32-bit grey to 8 bits. Pillow would clip it at 255, which is white."""
    values = np.asarray(image)
    levels = np.nan_to_num(values.astype(np.float32), copy=False)
    # The 32-bit modes state no range, so they get the smallest usual one that holds their values.
    ranges = (1, 255) if image.mode == "F" else (255,) if image.mode == "I" else ()
    levels *= 255 / next((top for top in ranges if levels.max() <= top), max(levels.max(), 65535))
    grey = PIL.Image.fromarray(levels.clip(0, 255, out=levels).round(out=levels).astype(np.uint8))
    if (transparent := image.info.get("transparency")) is not None:
        grey.putalpha(PIL.Image.fromarray(values != transparent))
    return grey
