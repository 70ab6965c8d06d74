"""Finding and opening the images that a row names or holds."""

import base64
import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from orchestrator.base.secrets import escape_controls, redact
from orchestrator.data.records import parse_cell
from orchestrator.data.text import Where
from workers.errors import InputError

_MAX_PIXELS = 64 << 20  # a processor needs about 20 bytes for each


def find_images(value: Any, folder: Path, where: Where) -> list[Any]:
    """Return a cell's images as paths, bytes or image objects, without opening them."""
    if isinstance(value, str):
        value = parse_cell(value)
    listed = value if isinstance(value, list) else [value]
    return [find_image(each, folder, where) for each in listed if each is not None]


def find_image(value: Any, folder: Path, where: Where) -> Any:
    """Return one stored image as a local path, bytes or an image object."""
    if isinstance(value, Mapping):  # as `datasets` stores one, or as a chat API takes it
        value = value.get("bytes") or value.get("path") or value.get("url")
    if not isinstance(value, str | Path):
        return value
    name = str(value).removeprefix("file://")
    if name.startswith("data:"):
        try:
            return base64.b64decode(name.partition(",")[2])
        except ValueError:
            raise InputError(f"{where}: an image's data is not valid base64") from None
    for spelling in (name, name.replace("\\", "/")):
        if "://" not in name and os.path.isfile(path := folder / os.path.expanduser(spelling)):
            return path
    shown = escape_controls(redact(str(value))[:200])
    raise InputError(f"{where}: the image {shown} is not a local file")


def bytes_held(image: Any) -> int:
    """Estimate the memory that an image takes. A path takes none."""
    if isinstance(image, bytes):
        return len(image)
    return getattr(image, "width", 0) * getattr(image, "height", 0)


def open_image(image: Any, where: Where) -> Any:
    """Decode an image as RGB, and refuse one that is damaged or too large."""
    from PIL import Image

    if isinstance(image, Image.Image):
        return image.convert("RGB")
    try:
        with Image.open(io.BytesIO(image) if isinstance(image, bytes) else image) as opened:
            if opened.width * opened.height > _MAX_PIXELS:
                raise ValueError(f"it has more than {_MAX_PIXELS:,} pixels, the limit")
            return opened.convert("RGB")
    except (OSError, ValueError, AttributeError, Image.DecompressionBombError) as error:
        raise InputError(f"{where}: cannot open the image: {error}") from None
