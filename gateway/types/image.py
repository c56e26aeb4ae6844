"""An image, from where a request names it to what an engine gets."""

from collections.abc import Iterable

from msgspec import Struct


class ImageProfile(Struct, frozen=True):
    """How a replica counts images. Replicas with equal ones are taken to give any image the same tokens."""

    frame: int  # what `Backend.count_image` gives beyond the tokens that an image adds to a prompt
    small: int  # the tokens that two images of fixed sizes add
    large: int


class Image(Struct, frozen=True):
    """A file that is within the limits, and decodes."""

    data: bytes
    media_type: str
    size: tuple[int, int]  # width and height, when it is upright
    placeholder: int  # the id that stands for it in a prompt
    added_tokens: dict[ImageProfile, int] = {}  # by how many an engine lengthens the prompt when it expands that id


class ImagePart(Struct, frozen=True):
    """An entry of a message's `images`."""

    offset: int  # in the message's text
    url: str
    place: str  # in the request, for errors
    digest: str  # of the URL
    wants_low_detail: bool = False
    image: Image | None = None  # once it is loaded


def added_tokens(images: Iterable[Image], profile: ImageProfile | None = None) -> int:
    """On a replica with this profile. Without one, or before it has counted them, the most on any replica."""
    return sum(
        image.added_tokens[profile] if profile in image.added_tokens else max(image.added_tokens.values(), default=0)
        for image in images
    )
