"""A message's content from its texts, images and files, whichever protocol they came by."""

import base64
import hashlib
import json
import re
from contextlib import suppress
from itertools import groupby

from msgspec import Struct
from msgspec.structs import replace

from gateway.api.shapes import join_parts
from gateway.types.conversation import Message, Tool
from gateway.types.errors import invalid
from gateway.types.image import ImagePart
from gateway.types.notice import Notice

ROLES_WITH_IMAGES = ("user", "tool")
INSTRUCTING_ROLES = ("system", "developer")
# Claude Code begins its instructions with this line. It differs between conversations, so they would share no prefix.
_BILLING_HEADER = "x-anthropic-billing-header:"
_TEXT_FILE = re.compile(r"data:(?:text/[\w.+-]+|application/(?:json|xml|yaml))(?:;charset=utf-8)?;base64,", re.I)


class Unreadable(Struct, frozen=True):
    """A part that the model cannot be given."""

    kind: str
    place: str
    problem: str
    code: str = "unsupported_parameter"


ContentPart = str | ImagePart | Unreadable


def image_part(url: str, place: str, detail: str | None = None) -> ImagePart:
    return ImagePart(0, url, place, hashlib.sha256(url.encode()).hexdigest()[:16], detail == "low")


def text_in_file(url: str) -> str | None:
    """Of a `data:` URL, if the file is only text."""
    if head := _TEXT_FILE.match(url):
        with suppress(ValueError):
            return base64.b64decode(url[head.end() :], validate=True).decode()
    return None


def labelled(**fields: str | None) -> list[ContentPart]:
    """The lines that stand before a document's text."""
    return [f"{name.capitalize()}: {value}" for name, value in fields.items() if value]


def found_tool(tool: Tool, *, is_new: bool) -> str:
    """What the model reads in the result of a search. The template's list stays as it was, and so does the prefix."""
    if is_new:
        return f"You can now call this tool too:\n{json.dumps(tool, ensure_ascii=False)}"
    return f"You can call the tool {tool['function']['name']}, which is defined above."


def content_fields(parts: list[ContentPart], role: str, notices: set[Notice]) -> Message:
    """A message's `content`, and its `images` if it has any. Nothing is put between an image and its neighbours.

    Instructions that were only a billing header get no `content`, and `conversation_of` leaves them out.
    """
    read = [_note_for(part, role, notices) if isinstance(part, Unreadable) else part for part in parts]
    if role in INSTRUCTING_ROLES and (kept := list(map(_without_billing_header, read))) != read:
        notices.add("billing_header_dropped")
        if not any(read := kept):
            return {}
    texts, images, length = [], [], 0
    for _, group in groupby(read, key=type):
        run = list(group)
        images += [replace(part, offset=length) for part in run if isinstance(part, ImagePart)]
        texts.append(join_parts([part for part in run if isinstance(part, str)]))
        length += len(texts[-1])
    return {"content": "".join(texts)} | ({"images": images} if images else {})


def _note_for(part: Unreadable, role: str, notices: set[Notice]) -> str:
    """A user can send something else. A tool's result stays in the history, so a refusal would end the agent's work."""
    if role != "tool":
        raise invalid(part.place, part.problem, part.code)
    notices.add("content_dropped")
    return f"[This result had a part of the type {part.kind[:40]}, which you cannot read. It is left out.]"


def _without_billing_header(part: str | ImagePart) -> str | ImagePart:
    is_header = isinstance(part, str) and part.startswith(_BILLING_HEADER)
    return str(part).partition("\n")[2].lstrip("\r\n") if is_header else part
