"""A reasoning item's `encrypted_content`, the only part of it that some clients send back.

It is the text itself, encoded and not encrypted: the same item shows that text, and so any gateway can read it.
It holds no ids, so a client that forges one can write no more than it could in `content`.
"""

import base64
from contextlib import suppress

_PREFIX = "text1."  # clients keep these, so a later form needs another


def packed(thought: str) -> str:
    return _PREFIX + base64.b64encode(thought.encode()).decode()


def unpacked(content: str) -> str | None:
    """None if another server made it."""
    if content.startswith(_PREFIX):
        with suppress(ValueError):
            return base64.b64decode(content.removeprefix(_PREFIX), validate=True).decode()
    return None
