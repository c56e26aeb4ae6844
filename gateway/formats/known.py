"""The formats that have a name, and corrections for templates that hide what their model writes."""

from msgspec import Struct

from gateway.config.reply_format import Block, CallFormat, ReplyFormat, ToolFormat

THINK = Block(open="<think>\n", close="\n</think>\n\n")
HERMES = CallFormat(shape="object", head="<tool_call>\n", tail="\n</tool_call>", separator="\n")
TOOL_LIST = Block(open="<tools>\n", close="\n</tools>")  # these two go with HERMES, where the gateway writes the prompt
TOOL_RESULT = Block(open="<tool_response>\n", close="\n</tool_response>")
CHATML_SIGN = "<|im_start|>"

_QWEN3_CODER = CallFormat(
    shape="tags",
    head="<tool_call>\n<function={name}>\n",
    key="<parameter={key}>\n",
    value_end="\n</parameter>\n",
    tail="</function>\n</tool_call>",
    separator="\n",
)
_LLAMA = CallFormat(shape="object", open=("", "<|python_tag|>"), separator="; ", arguments_key="parameters")
_LLAMA_PYTHON = CallFormat(
    shape="python",
    open=("[", "<|python_start|>["),
    head="{name}(",
    tail=")",
    separator=", ",
    close=("]", "]<|python_end|>"),
)
_LLAMA_4 = ReplyFormat(answer=Block(open=("", "<|python_start|>")), calls=(_LLAMA, _LLAMA_PYTHON))
_MISTRAL_LIST = CallFormat(shape="object", open="[TOOL_CALLS][", separator=", ", close="]")
_MISTRAL = CallFormat(shape="json", head=("[TOOL_CALLS]{name}[ARGS]", "[TOOL_CALLS]{name}[CALL_ID]{id}[ARGS]"))
_KIMI = CallFormat(
    shape="json",
    open="<|tool_calls_section_begin|>",
    head=tuple(
        f"<|tool_call_begin|>{prefix}{{name}}:{{index}}<|tool_call_argument_begin|>" for prefix in ("functions.", "")
    ),
    tail="<|tool_call_end|>",
    close="<|tool_calls_section_end|>",
)
_GRANITE = CallFormat(shape="object", open=("<|tool_call|>[", "<tool_call>["), separator=", ", close="]")
_LFM = CallFormat(
    shape="python", open="<|tool_call_start|>[", head="{name}(", tail=")", separator=", ", close="]<|tool_call_end|>"
)
_GEMMA_THOUGHT = Block(open="<|channel>thought\n", close="\n<channel|>")
_GRANITE_THOUGHT = Block(open="Here is my thought process:\n", close="\nHere is my response:\n")
_HARMONY = ReplyFormat(
    answer=Block(
        open=(
            "<|channel|>final<|message|>",
            "<|channel|>final <|constrain|>{any}<|message|>",
            "<|channel|>commentary<|message|>",
        ),
        close="<|end|><|start|>assistant",
    ),
    calls=(
        CallFormat(
            shape="json",
            head=(
                "<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>",
                "<|channel|>{any} to=functions.{name} <|constrain|>{any}<|message|>",
                "<|channel|>{any} to=functions.{name}{any}<|message|>",
                " to=functions.{name}<|channel|>{any}<|constrain|>{any}<|message|>",
                " to=functions.{name}<|channel|>{any}<|message|>",
            ),
            tail="<|end|>",
            separator="<|start|>assistant",
        ),
    ),
)

NAMED: dict[ToolFormat, ReplyFormat] = {
    "hermes": ReplyFormat(calls=(HERMES,)),
    "qwen3-coder": ReplyFormat(calls=(_QWEN3_CODER,)),
    "llama3": ReplyFormat(calls=(_LLAMA,)),
    "mistral": ReplyFormat(calls=(_MISTRAL_LIST, _MISTRAL), call_id="{short_id}"),
}
# For a template that shows no call: what its prompt must say, the tokens that must exist, and the form that is meant.
TOLD_IN_PROSE = (
    (("<tool_call>", "</tool_call>", "<function=", "<parameter="), (), _QWEN3_CODER),
    (("<tool_call>", "</tool_call>", "name", "arguments"), (), HERMES),
    (("<|tool_call|>", "JSON list"), (), _GRANITE),
    (("List of tools:",), ("<|tool_call_start|>",), _LFM),
)


class Correction(Struct, frozen=True):
    """Its forms of calls are read beside the derived one, so a sign that misleads can break no proven format."""

    signs: tuple[str, ...]  # all are in the template's source
    format: ReplyFormat = ReplyFormat()
    efforts: tuple[str, ...] | None = None  # that the model was trained on, where the template takes any word
    raw_results: bool = False  # the template quotes a tool's result as JSON, and the model was trained on it as it is


CORRECTIONS = (
    Correction(("<|channel|>", "<|message|>", "functions."), _HARMONY, ("low", "medium", "high"), raw_results=True),
    Correction(("ipython<|end_header_id|>", "parameters"), ReplyFormat(calls=(_LLAMA,))),
    Correction(("<|python_start|>",), _LLAMA_4),
    Correction(("[TOOL_CALLS]", "[ARGS]"), ReplyFormat(calls=(_MISTRAL,), call_id="{short_id}")),
    Correction(("[TOOL_CALLS]",), ReplyFormat(call_id="{short_id}")),
    Correction(("<|tool_call_argument_begin|>",), ReplyFormat(calls=(_KIMI,), call_id="functions.{name}:{index}")),
    Correction(("<|channel>", "<channel|>"), ReplyFormat(reasoning=_GEMMA_THOUGHT)),
    Correction(("Here is my thought process:", "Here is my response:"), ReplyFormat(reasoning=_GRANITE_THOUGHT)),
)


def correction_for(source: str) -> Correction:
    return next((each for each in CORRECTIONS if all(sign in source for sign in each.signs)), Correction(()))
