"""Reads and writes image files. Pillow is imported on first use, so that a gateway for text does not pay for it."""

import base64
import io
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING

from gateway.types.image import Image

if TYPE_CHECKING:
    import PIL.Image

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_MAX_SIDE = 2**15  # each row costs memory of its own, so a limit on pixels is not enough
_BLOCK_BYTES = 2**26  # glibc gives blocks this large back at once, and keeps smaller ones for each thread
_DECODING_BYTES = 16  # for each pixel, at worst
Borrow = Callable[[int], AbstractContextManager[object]]

# Pillow only warns of a size that is far beyond every limit here.
warnings.filterwarnings("error", "Image size .* could be decompression bomb")


class BadImageError(Exception):
    """Its text says what is wrong with the file."""


class TooManyPixelsError(Exception):
    pass


def read_image(data: bytes, placeholder: int, max_pixels: int, borrowed: Borrow = nullcontext) -> Image:
    """The size is read from the header, and only a file within the limit is decoded, in memory that is `borrowed`."""
    with _explained():
        width, height = _webp_size(data) or _open(data).size
    if width * height > max_pixels:
        raise TooManyPixelsError
    if max(width, height) > _MAX_SIDE:
        raise BadImageError(f"is {width} by {height} pixels, and a side may have {_MAX_SIDE}")
    with borrowed(width * height * _DECODING_BYTES), _explained():
        return _decoded(data, placeholder)


def _decoded(data: bytes, placeholder: int) -> Image:
    from PIL import ImageOps

    with _open(data) as file:
        kind = "JPEG" if file.format == "MPO" else str(file.format)  # a phone's photo, with a depth map
        if kind != "JPEG" and getattr(file, "is_animated", False):
            raise BadImageError("is animated, and the model would see only its first frame. Send frames as images")
        ImageOps.exif_transpose(file, in_place=True)
        if file.mode == "I;16":  # engines would clip it to 8 bits, which leaves nearly all of it white
            return _as_png(file.point(lambda value: value / 257).convert("L"), placeholder)
        return Image(data, f"image/{kind.lower()}", file.size, placeholder)


def _open(data: bytes) -> "PIL.Image.Image":
    import PIL.Image

    PIL.Image.core.set_block_size(_BLOCK_BYTES)  # type: ignore[attr-defined]
    return PIL.Image.open(io.BytesIO(data), formats=_FORMATS)


def _webp_size(data: bytes) -> tuple[int, int] | None:
    """Pillow takes all the memory for a WebP before it tells its size."""
    if data[:4] != b"RIFF" or data[8:12] != b"WEBP":
        return None
    if data[12:16] == b"VP8X":
        return 1 + int.from_bytes(data[24:27], "little"), 1 + int.from_bytes(data[27:30], "little")
    if data[12:16] == b"VP8L":
        bits = int.from_bytes(data[21:25], "little")
        return 1 + (bits & 0x3FFF), 1 + (bits >> 14 & 0x3FFF)
    return int.from_bytes(data[26:28], "little") & 0x3FFF, int.from_bytes(data[28:30], "little") & 0x3FFF


@contextmanager
def _explained() -> Iterator[None]:
    import PIL.Image

    try:
        yield
    except (PIL.Image.DecompressionBombError, PIL.Image.DecompressionBombWarning):
        raise TooManyPixelsError from None
    except PIL.UnidentifiedImageError:
        raise BadImageError("is not a PNG, JPEG, WebP or GIF file") from None
    except (BadImageError, MemoryError):
        raise
    except Exception as error:  # Pillow's decoders raise many kinds
        raise BadImageError(f"is damaged: {str(error)[:100]}") from None


def pixels_of(image: Image) -> "PIL.Image.Image":
    """Upright, and white where it is transparent, as `vllm serve` decodes it."""
    import PIL.Image
    from PIL import ImageOps

    file = _open(image.data)
    ImageOps.exif_transpose(file, in_place=True)
    if not file.has_transparency_data:
        return file.convert("RGB")
    layer, pixels = file.convert("RGBA"), PIL.Image.new("RGB", file.size, "white")
    pixels.paste(layer, mask=layer)
    return pixels


def blank_image(size: tuple[int, int], placeholder: int) -> Image:
    import PIL.Image

    return _as_png(PIL.Image.new("1", size), placeholder)


def data_url(image: Image) -> str:
    return f"data:{image.media_type};base64,{base64.b64encode(image.data).decode()}"


def _as_png(pixels: "PIL.Image.Image", placeholder: int) -> Image:
    pixels.save(file := io.BytesIO(), "PNG", compress_level=1)
    return Image(file.getvalue(), "image/png", pixels.size, placeholder)
