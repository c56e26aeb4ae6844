"""Shows text that others wrote, so that it can neither hide itself nor command the terminal."""

from rich.console import Console


def new_console() -> Console:
    return Console(markup=False, emoji=False, highlight=False)


def visible(text: str) -> str:
    """Spells out control characters, odd spaces and direction marks, as Python would."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
