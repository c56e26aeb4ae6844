"""Finds the token that a model's template writes for an image, and that its engine then expands."""

from collections import Counter

from gateway.model.files import ModelFiles, token_ids
from gateway.prompt.image_marks import mark
from gateway.prompt.markers import Markers
from gateway.prompt.template import ChatTemplate
from gateway.types.conversation import Conversation

_CONFIG_KEYS = ("image_token_id", "image_token_index", "media_placeholder_token_id")


def find_placeholder(files: ModelFiles, template: ChatTemplate, markers: Markers) -> str | None:
    """None if the model has no vision encoder, or has a template with no place for an image."""
    if not files.has_vision:
        return None
    plain, shown = (
        template.attempt(Conversation([{"role": "user", "content": f"Zqbefore{image}Zqafter"}])) or ""
        for image in ("", mark(0, "\0"))
    )
    if "Zqbefore" not in shown or "Zqafter" not in shown:
        return None
    gained = Counter(markers.pattern.findall(shown)) - Counter(markers.pattern.findall(plain))
    once = [marker for marker, count in gained.items() if count == 1]
    # Qwen's templates write it between two other markers. Gemma's write one that the configuration does not name.
    named = token_ids([files.config.get(key) for key in _CONFIG_KEYS])
    candidates = [marker for marker in once if markers.ids[marker] in named] or once
    return candidates[0] if len(candidates) == 1 else None
