"""Texts on which tokenizers are known to part ways."""

WORDS = ("Hello, my name is", " Hello", "red fox naps", "WE'LL pay 1234567 for fooBar/baz, won't we?")
WHITESPACE = (
    "a  b",
    "a\nb",
    "a\n  b",
    "x\n\n1. a",
    "def f(x):\n    if x:\n\t\treturn 1\n\n    \n    return  2",
    "a \n \n b\r\nc    3",
)
CHARACTERS = (
    '{"key": [1, 2.5e-3], "x_y": "<a> ~^`\\|@#$%&*+=;!?"}',
    "篇幅很长的中文，日本語のテキスト。",
    "🦙 🪿 👩‍👩‍👧 ✅",
    "Café naïve Größe Привет 안녕하세요 مرحبا नमस्ते ½ ٣",
    "e\u0301\u00a0x\u3000y",
)
TEXTS = WORDS + WHITESPACE + CHARACTERS
