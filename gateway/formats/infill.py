"""How code models are asked to fill in the middle. No template says so: only their tokens do."""

from collections.abc import Container

from msgspec import Struct


class InfillFormat(Struct, frozen=True):
    """The markers before the prompt, the suffix and the model's own text."""

    prefix: str
    suffix: str
    middle: str = ""
    suffix_first: bool = False

    @property
    def markers(self) -> list[str]:
        return list(filter(None, (self.prefix, self.suffix, self.middle)))


_FORMATS = (
    InfillFormat("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma, Granite 4
    InfillFormat("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3
    InfillFormat("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    InfillFormat("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek
    InfillFormat("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM-4.5
    InfillFormat("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
    InfillFormat("<[fim-prefix]>", "<[fim-suffix]>", "<[fim-middle]>", suffix_first=True),  # Seed-Coder
    InfillFormat("[PREFIX]", "[SUFFIX]", suffix_first=True),  # Codestral
)
# With which these models end the middle. A chat model's files name only the end of its turn.
INFILL_ENDS = (
    "<|endoftext|>",
    "<|end_of_text|>",
    "▁<EOT>",
    "<|fim_pad|>",
    "<|file_sep|>",
    "<|file_separator|>",
    "<file_sep>",
)


def infill_format(added_tokens: Container[str]) -> InfillFormat | None:
    return next((form for form in _FORMATS if all(marker in added_tokens for marker in form.markers)), None)
