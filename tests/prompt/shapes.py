"""Prompters for every shape of template: invented ones, the stand-ins, and the public ones."""

from tests.formats.families import CALLS, folder_for, source
from tests.support.folders import TEMPLATES, add_tokens, edited, load_prompter, model_folder, update

STAND_INS = {stand_in: name for name, (stand_in, _, _) in TEMPLATES.items()}
# What templates do with a system message that is not the first.
EACH_MESSAGE, LAST_TURN = "{%- for m in messages %}", "m.reasoning_content and loop.last"
SINCE_QUESTION = "m.reasoning_content and 'user' not in messages[loop.index:] | map(attribute='role')"
HABITS = {
    "shows": EACH_MESSAGE,
    "refuses": EACH_MESSAGE + "{{ raise_exception('late') if m.role == 'system' and not loop.first }}",
    "moves": "{%- set messages = messages | selectattr('role', 'eq', 'system') | list"
    " + messages | rejectattr('role', 'eq', 'system') | list %}" + EACH_MESSAGE,
    "drops": "{%- set messages = messages[:1] + messages[1:] | rejectattr('role', 'eq', 'system') | list %}"
    + EACH_MESSAGE,
}


def invented(tmp_path, shape, habit):
    text = source(CALLS[shape]).replace(EACH_MESSAGE, HABITS[habit]).replace(LAST_TURN, SINCE_QUESTION)
    return load_prompter(folder_for(tmp_path, text))


def public(tmp_path, folder, name, entry):
    model = model_folder(tmp_path, "byte-level", None)
    named = {"eos_token": entry.get("eos", entry["ends"][0]), "bos_token": entry.get("bos")}
    with edited(model, "tokenizer.json") as spec:
        add_tokens(spec, [*filter(None, named.values()), *entry["ends"], *entry["special"], *entry.get("added", ())])
    update(model, "tokenizer_config.json", chat_template=(folder / f"{name}.jinja").read_text("utf-8"), **named)
    return load_prompter(model)
