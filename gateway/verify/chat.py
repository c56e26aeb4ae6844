"""Checks of the chat template against the tokenizer."""

from msgspec.structs import replace

from gateway.prompt.markers import MARKER_SHAPE
from gateway.prompt.prompter import Prompter
from gateway.prompt.template import TOOL_ROUND
from gateway.types.conversation import Conversation, Message
from gateway.verify.report import Difference, Finding

_NO_TEMPLATE = "there is no chat template, so the model serves completions only"


def _said(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def chat_probe(text: str = "Hi") -> Conversation:
    return Conversation([_said("user", text), _said("assistant", "Hello"), _said("user", "Thanks")])


WITH_SYSTEM = Conversation([_said("system", "Be brief."), _said("user", "Hi")])


def _rendered(prompter: Prompter) -> str:
    return (prompter.template and prompter.template.attempt(chat_probe())) or ""


def check_markers(prompter: Prompter) -> Finding:
    vocabulary, template, ids = prompter.vocabulary, prompter.template, prompter.markers.ids
    others = [template.attempt(each) or "" for each in (WITH_SYSTEM, TOOL_ROUND)] if template else []
    renderings = [_rendered(prompter), *others]
    # One that only tools bring is for `replies`, which refuses only them.
    for marker in MARKER_SHAPE.findall(" ".join(renderings[:2])):
        if marker not in ids:
            return Finding(
                "markers",
                "failed",
                f"the template writes {marker}, which is not a token",
                marker,
                Difference.between(vocabulary, [], vocabulary.encode(marker)),
                "The template is another model's, or the tokenizer lacks the fine-tune's added tokens.",
                "Use the model's own template and tokenizer. If it was trained on spelt-out markers, "
                "add `markers` to `accept`.",
            )
    # A BOS at the very start has nothing before it. Without a template, callers write the markers.
    written = {marker for text in renderings for marker in prompter.markers.pattern.findall(text, 1)}
    written = written if template else set(ids)
    for marker in sorted(ids, key=lambda marker: marker not in written):
        for before in ("", "x", " ", "\n"):
            actual = vocabulary.encode(before + marker)
            if actual.count(ids[marker]) != 1 and ids[marker] != vocabulary.unknown_id:
                return Finding(
                    "markers",
                    "failed" if marker in written else "warning",
                    f"{marker} is not one token after {before!r}",
                    before + marker,
                    Difference.between(vocabulary, [*vocabulary.encode(before), ids[marker]], actual),
                    "The token is flagged `normalized` or `single_word`, so it is found only after a space.",
                    "Set both flags to false for it in tokenizer.json.",
                )
    return Finding("markers", "passed", f"each of {len(ids)} control tokens stays whole")


def check_unknown_token(prompter: Prompter) -> Finding:
    vocabulary = prompter.vocabulary
    for text in filter(None, (_rendered(prompter), "Hello, my name is")):
        ids = vocabulary.encode(text)
        if vocabulary.unknown_id in ids:
            summary = "an ordinary prompt has the unknown token in it"
            difference = Difference.between(vocabulary, ids[: ids.index(vocabulary.unknown_id or 0)], ids)
            cause = "The template writes something that this tokenizer cannot spell."
            fix = "Use the template and the tokenizer that the model was trained with."
            return Finding("unknown_token", "failed", summary, text, difference, cause, fix)
    return Finding("unknown_token", "passed", "an ordinary prompt has no unknown token")


def check_bos(prompter: Prompter) -> Finding:
    vocabulary, text = prompter.vocabulary, _rendered(prompter)
    automatic = vocabulary.special_prefix
    named = vocabulary.id_of(prompter.files.special_token("bos_token"))
    ids = vocabulary.encode(text)
    if len(automatic) > 1 and len(set(automatic)) == 1:
        difference = Difference.between(vocabulary, automatic[:1], automatic)
        cause, fix = "Its post-processor was applied twice.", "Use the publisher's tokenizer.json."
        return Finding("bos", "failed", "the tokenizer adds BOS twice", "", difference, cause, fix)
    if automatic and named is not None and automatic[0] != named:
        summary = "the tokenizer begins a text with a token that is not its bos_token"
        difference = Difference.between(vocabulary, [named], automatic)
        cause = "tokenizer.json's post-processor and tokenizer_config.json come from different models."
        fix = "Take both files from one release of the model."
        return Finding("bos", "failed", summary, "", difference, cause, fix)
    if prompter.has_doubled_bos(ids):
        difference = Difference.between(vocabulary, ids[1:], ids)
        cause, fix = "The template writes it twice. The gateway drops one.", "Remove one from the template."
        return Finding("bos", "warning", "BOS is doubled", text, difference, cause, fix)
    if prompter.files.tokenizer_config.get("add_bos_token") and named is not None and not automatic:
        automatic = [named]
        if not text:
            summary = "add_bos_token is set, but tokenizer.json adds no BOS"
            difference = Difference.between(vocabulary, automatic + vocabulary.encode("Hi"), vocabulary.encode("Hi"))
            cause = "Some versions of transformers add it. The gateway follows tokenizer.json."
            fix = "If the model was trained with a BOS, add it to the file's post-processor."
            return Finding("bos", "warning", summary, "Hi", difference, cause, fix)
    if text and not prompter.files.is_encoder_decoder and ids[: len(automatic)] != automatic:
        summary = f"the tokenizer begins every text with {vocabulary.piece(automatic[0])}, and the template does not"
        difference = Difference.between(vocabulary, automatic + ids, ids)
        cause = "The template leaves BOS to a second encoding step, or writes another token for it."
        fix = "Begin the template with {{ bos_token }}. If the model was tuned without it, add `bos` to `accept`."
        return Finding("bos", "failed", summary, text, difference, cause, fix)
    return Finding("bos", "passed", "prompts begin with one BOS" if automatic else "the tokenizer adds no BOS")


def check_stop_tokens(prompter: Prompter) -> Finding:
    vocabulary, ending = prompter.vocabulary, prompter.end_of_turn
    if not prompter.stop_ids and not ending:
        cause = "Neither the tokenizer's config nor the model's names an EOS."
        fix = "Set eos_token in tokenizer_config.json."
        return Finding("stop_tokens", "failed", "nothing would end a reply", cause=cause, fix=fix)
    if ending and prompter.markers.ids.get(ending) not in prompter.declared_stop_ids:
        summary = f"the template ends a turn with {ending}, which the files do not name as EOS"
        difference = Difference.between(vocabulary, vocabulary.encode(ending), sorted(prompter.declared_stop_ids))
        cause = "The files kept the base model's EOS. The gateway stops on both; other servers would run on."
        fix = "Add it to eos_token_id in generation_config.json."
        return Finding("stop_tokens", "warning", summary, ending, difference, cause, fix)
    names = " ".join(map(vocabulary.piece, sorted(prompter.stop_ids)))
    return Finding("stop_tokens", "passed", f"replies end at {names}")


def check_template(prompter: Prompter) -> Finding:
    template, omissions = prompter.template, prompter.omissions
    if template is None or omissions is None:
        return Finding("template", "not checked", _NO_TEMPLATE)
    fix = "Set `chat_template` to a file that renders every role, or to chatml."
    if not _rendered(prompter):
        cause = "It raises an error, or writes nothing, for user, assistant, user."
        return Finding("template", "failed", "the template cannot render a plain chat", cause=cause, fix=fix)
    gaps = []
    for conversation in (chat_probe(), WITH_SYSTEM, TOOL_ROUND):
        dropped = omissions.find(conversation).whole
        if template.attempt(conversation) is None:
            gaps.append(f"refuses {'tool' if conversation.tools else 'system'} messages")
        elif dropped is not None and conversation.tools:
            gaps.append("drops tool messages")
        elif dropped is not None:
            role = conversation.messages[dropped]["role"]
            gaps.append(f"drops {role} messages")
            if role != "system":
                cause = "It has no branch for that role, or renders only the last message."
                return Finding("template", "failed", f"the template {gaps[-1]}", _rendered(prompter), None, cause, fix)
    cause = "It has no place for that role. Such a message becomes part of a user's, with the notice messages_merged."
    causes = [cause] if gaps else []
    opened, closed = (template.attempt(replace(chat_probe(), add_generation_prompt=on)) for on in (True, False))
    if opened == closed and (ending := prompter.end_of_turn) and (opened or "").rstrip().endswith(ending):
        gaps.append("never opens the assistant's turn")
        causes.append("It ignores add_generation_prompt, so the model has to write the turn's opening itself.")
    if gaps:
        return Finding("template", "warning", f"the template {' and '.join(gaps)}", cause=" ".join(causes), fix=fix)
    return Finding("template", "passed", "every role reaches the prompt")
