"""Invented families, one for each shape. No public model has these markers, so nothing can know them by name."""

from types import SimpleNamespace

from gateway.formats.find import configured_variables, find_format
from gateway.prompt.template import ChatTemplate
from tests.support.folders import add_tokens, edited, model_config, model_folder, update

FRAME = """
{%- for tool in tools or [] %}{{ '<|lib|>' ~ tool | tojson }}{% endfor %}
{%- for m in messages %}
{{- '<|as|>' ~ m.role ~ '\\n' }}
{%- if m.reasoning_content and loop.last %}{{ REASONING }}{% endif %}
{%- if m.content %}{{ ANSWER if m.role == 'assistant' else m.content }}{% endif %}
{%- if m.tool_calls %}CALLS{% endif %}
{{- '<|fin|>' }}
{%- endfor %}
{{- '<|as|>assistant\\n' if add_generation_prompt }}"""
EACH_CALL = "{% for call in m.tool_calls %}{% set f = call.function %}BODY{% endfor %}"
_VALUE = "(v if v is string else v | tojson)"
_MACROS = """
{%- macro lax(v) %}{% if v is string %}{{ '<|q|>' ~ v ~ '<|q|>' }}
{%- elif v is mapping %}{{ '{' }}{% for k, w in v.items() %}{{ k ~ ':' ~ lax(w) ~ (',' if not loop.last) }}{% endfor %}}
{%- elif v is iterable %}[{% for w in v %}{{ lax(w) ~ (',' if not loop.last) }}{% endfor %}]
{%- else %}{{ v | tojson }}{% endif %}{% endmacro %}
{%- macro nest(v) %}{% if v is string %}{{ v }}
{%- elif v is mapping %}{% for k, w in v.items() %}{{ '<|x|><' ~ k ~ '>' ~ nest(w) ~ '<|x|></' ~ k ~ '>' }}{% endfor %}
{%- elif v is iterable %}{% for w in v %}{{ '<|x|><li>' ~ nest(w) ~ '<|x|></li>' }}{% endfor %}
{%- else %}{{ v | tojson }}{% endif %}{% endmacro %}"""
CALLS = {
    "object": EACH_CALL.replace("BODY", "{{ '<|do|>' ~ {'fn': f.name, 'with': f.arguments} | tojson ~ '<|done|>' }}"),
    "keyed": "<|do|>["
    + EACH_CALL.replace("BODY", "{{ {f.name: f.arguments} | tojson ~ (', ' if not loop.last) }}")
    + "]<|done|>",
    "json": "<|plan|>"
    + EACH_CALL.replace(
        "BODY", "{{ '<|do|>' ~ loop.index ~ '. ' ~ f.name ~ '<|q|>' ~ f.arguments | tojson ~ '<|done|>' }}"
    ),
    "notation": EACH_CALL.replace("BODY", "{{ '<|do|>run ' ~ f.name ~ lax(f.arguments) ~ '<|done|>' }}"),
    "tags": EACH_CALL.replace(
        "BODY",
        "{{ '<|do|>\\n<use tool=' ~ f.name ~ '>\\n' }}{% for k, v in f.arguments.items() %}"
        f"{{{{ '<set ' ~ k ~ '>\\n' ~ {_VALUE} ~ '\\n</set>\\n' }}}}{{% endfor %}}{{{{ '</use>\\n<|done|>' }}}}",
    ),
    "typed tags": EACH_CALL.replace(
        "BODY",
        "{{ '<|do|>' ~ f.name }}{% for k, v in f.arguments.items() %}"
        f"{{{{ '<|q|>' ~ k ~ ' as ' ~ ('text' if v is string else 'data') ~ '<|x|>' ~ {_VALUE} ~ '<|plan|>' }}}}"
        "{% endfor %}<|done|>",
    ),
    "nested tags": EACH_CALL.replace("BODY", "{{ '<|do|>' ~ f.name ~ '\\n' ~ nest(f.arguments) ~ '<|done|>' }}"),
    "python": "<|do|>"
    + EACH_CALL.replace(
        "BODY",
        "{{ f.name }}({% for k, v in f.arguments.items() %}{{ k ~ '=' ~ v | tojson ~ (', ' if not loop.last) }}"
        "{% endfor %}){{ '\\n' if not loop.last }}",
    )
    + "<|done|>",
}
# Its strings lose their quotes and have no end marker, so nothing could read them back.
UNREADABLE = EACH_CALL.replace("BODY", "{{ '<|do|>' ~ f.name ~ ' ' ~ f.arguments.values() | join(' ') }}")
TOKENS = [f"<|{name}|>" for name in ("lib", "as", "fin", "do", "done", "plan", "q", "x", "hmm", "aha", "say", "said")]


def source(calls, reasoning="'<|hmm|>' ~ m.reasoning_content ~ '<|aha|>'", answer="m.content"):
    return _MACROS + FRAME.replace("REASONING", reasoning).replace("ANSWER", answer).replace("CALLS", calls)


def find(text, *, tokens=TOKENS, ends=("<|fin|>",), named=None, published=None, **settings):
    model, files = (
        model_config("unused", **settings),
        SimpleNamespace(special_token=(named or {}).get, has_vision=False),
    )
    template = ChatTemplate({"default": text}, files, None, configured_variables(model))
    return template, find_format(template, model, tokens, set(ends), published)


def folder_for(root, text):
    """A model's files, in which the invented markers are tokens."""
    folder = model_folder(root, "byte-level", None)
    with edited(folder, "tokenizer.json") as spec:
        add_tokens(spec, TOKENS)
    update(folder, "tokenizer_config.json", eos_token="<|fin|>", chat_template=text)
    (folder / "config.json").unlink()
    return folder
