"""Makes untrusted text safe for a terminal."""


def visible(text: str) -> str:
    """Spells out control characters, odd spaces and direction marks, as Python would."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def error_text(error: Exception) -> str:
    """A message may be a list, whose lines are indented. No other line break is kept."""
    return "Error: " + "\n  ".join(map(visible, str(error).split("\n  ")))
