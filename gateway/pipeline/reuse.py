"""Where the model has already written what the gateway would write for it, the model's own tokens stand."""

from gateway.prompt.prompter import Prompter
from gateway.prompt.splice import last_characters

_SPARE_SPACES = 16


def reuse_sampled(prompter: Prompter, ids: list[int], pieces: list[str]) -> tuple[int, list[str]]:
    """How many of the ids spell the start of the pieces, whatever their white space, and the pieces that are left."""
    owed = "".join(pieces)
    letters = [at for at, character in enumerate(owed) if not character.isspace()]
    wanted = "".join(owed[at] for at in letters)
    inside_markers, start = set[int](), 0
    for number, piece in enumerate(pieces):
        inside_markers.update(range(start + 1, start + len(piece)) if number % 2 else ())
        start += len(piece)
    count, position, text = 0, 0, ""
    for number, id_ in enumerate(ids[: len(owed) + _SPARE_SPACES], 1):
        text += prompter.vocabulary.decode([id_])
        if not wanted.startswith(spelt := "".join(text.split())):
            break
        if (end := letters[len(spelt) - 1] + 1 if spelt else 0) in inside_markers:
            break
        space, rest = text[len(text.rstrip()) :], owed[end:]
        gap = rest[: len(rest) - len(rest.lstrip())]
        if spelt or gap.startswith(space):  # white space alone may be a model that writes nothing else
            count, position = number, end + (len(space) if gap.startswith(space) else len(gap))
    return count, last_characters(pieces, len(owed) - position) if position < len(owed) else [""]
