"""Makes a chat model's prompts: guard, render, encode."""

import hashlib
from collections.abc import Callable
from functools import partial
from itertools import groupby, takewhile
from typing import Any

from msgspec.structs import replace

from gateway.config.reply_format import Block, ReplyFormat, alternatives
from gateway.config.schema import ModelConfig
from gateway.formats import history, writer
from gateway.formats.find import TemplateAnalysis, configured_format, configured_variables, find_format
from gateway.formats.infill import INFILL_ENDS, infill_format
from gateway.model.files import ModelFiles, token_ids
from gateway.model.vocabulary import Vocabulary
from gateway.prompt.abridging import Abridger
from gateway.prompt.effort import Efforts
from gateway.prompt.guarding import Guarder
from gateway.prompt.instructions import InstructionPlacer
from gateway.prompt.limit import NO_LIMIT, PromptLimit
from gateway.prompt.omissions import OmissionFinder
from gateway.prompt.placeholder import find_placeholder
from gateway.prompt.rendering import Renderer
from gateway.prompt.reshape import first_accepted
from gateway.prompt.results import in_call_order
from gateway.prompt.splice import Spliced, Splicer, joined
from gateway.prompt.template import ChatTemplate, template_sources
from gateway.prompt.tokenizer import ModelTokenizer, declared_stop_ids
from gateway.types.conversation import Conversation, Message
from gateway.types.deadline import require_thread
from gateway.types.errors import ApiError, invalid, unsupported
from gateway.types.image import Image
from gateway.types.prompt import Prompt, checksum_of
from gateway.types.turn import KeptTurn, Miss, TurnResult

_ENDING_CHARACTERS = 200  # more than an empty block of reasoning has
_BRIEF_CHARACTERS, _BRIEF_CHARACTERS_FAST = 24_000, 96_000  # a template may make much of a small request


class Prompter(ModelTokenizer):
    def __init__(self, model: ModelConfig, files: ModelFiles, vocabulary: Vocabulary, serving: bool) -> None:
        sources = template_sources(files, vocabulary, model.chat_template == "chatml")
        call_id, variables = configured_format(model).call_id, configured_variables(model)
        self.template = template = ChatTemplate(sources, files, call_id, variables) if sources else None
        self.omissions = OmissionFinder(template) if template else None
        self._instructions = InstructionPlacer(template) if template else None
        self.efforts = Efforts(template) if template else None
        self.format = _analysed(template, model, files, vocabulary) if template else None
        description = self.format.description if self.format else ReplyFormat()
        self._reasoning, self._answer_open = description.reasoning or Block(), writer.open_answer(description).strip()
        # The ids of the tokens in the format's markers, and the character that each is to the parser.
        in_replies = self.format.syntax.alphabet.characters if self.format else {}
        self.marker_characters = {id_: in_replies[text] for id_, text in vocabulary.added.items() if text in in_replies}
        source = template.source + (history.MARKERS if template.supply else "") if template else ""
        super().__init__(files, vocabulary, serving, source, in_replies)
        placeholder = find_placeholder(files, template, self.markers) if template else None
        self._renderer = Renderer(template, self.omissions, placeholder) if template and self.omissions else None
        reads_inline = self.format and self.format.reads_reasoning_in_content
        self._guarder = Guarder(self.markers, self._reasoning if reads_inline else None)
        self.abridger = Abridger(model.name, source, self.from_conversation)
        self.image_id = self.markers.ids.get(placeholder or "")  # None: the model takes no images

        self.end_of_turn = self.format.end_of_turn if self.format else None
        end_id = self.markers.ids.get(self.end_of_turn or "")
        end_of_calls = vocabulary.id_of(self.format.end_of_calls if self.format else None)
        self.stop_ids = self.declared_stop_ids.union(token_ids([end_id, end_of_calls]))
        # Some models were trained to spell their end of turn out.
        self.stop_strings = (self.end_of_turn,) if self.end_of_turn and end_id is None else ()
        self.fingerprint = hashlib.sha256(vocabulary.fingerprint + source.encode()).digest()
        ends = [*(vocabulary.decode([id_]) for id_ in self.stop_ids), *self.stop_strings]
        self._infill = infill_format(self.markers.ids)
        infill_ends = (*INFILL_ENDS, *self._infill.markers) if self._infill else ()
        self.infill_end_ids = frozenset(self.markers.ids[end] for end in infill_ends if end in self.markers.ids)
        self.splicer = Splicer(template, self.format, self.markers, ends) if template and self.format else None

    def from_conversation(
        self, conversation: Conversation, *, skip_reasoning: bool = False, limit: PromptLimit = NO_LIMIT
    ) -> Prompt:
        if self.format is None or self._instructions is None:
            problem = "this model has no chat template, so it serves /v1/completions only. Set its `chat_template`"
            raise invalid("messages", problem)
        if conversation.tools and not self.format.description.calls:
            raise unsupported("tools", f"{self.format.calls_problem}. Set the model's `tool_format` or `reply_format`")
        last = conversation.messages[-1]
        can_continue = last["role"] == "assistant" and "tool_calls" not in last and not self.files.is_encoder_decoder
        if conversation.continue_final_message and not can_continue:
            problem = "needs a decoder-only model, and a last message of the assistant's with no tool calls"
            raise invalid("continue_final_message", problem)
        open_turns = _turns_since_question(conversation.messages)
        ordered, is_mended = in_call_order(conversation.messages)
        conversation = replace(conversation, messages=self._instructions.placed(ordered, conversation.template_kwargs))
        guarded, guard, images = self._guarder.guarded(conversation)
        kept = {at: m.get("kept", "off") for at, m in enumerate(conversation.messages) if m["role"] == "assistant"}
        unfinished = conversation.continue_final_message
        make = partial(self._prompt_with, guarded, guard, images, unfinished, open_turns, skip_reasoning, limit)
        for tries_left in (2, 1, 0):  # a turn that the template has no place for is rendered as the client sent it
            turns = {at: turn for at, turn in kept.items() if isinstance(turn, KeptTurn)}
            if isinstance(made := make(turns), Prompt):
                break
            kept |= dict.fromkeys(turns, "template") | made if tries_left == 1 else made
        assert isinstance(made, Prompt)
        if (is_mended or conversation.messages != ordered) and "messages_merged" not in made.notices:
            made = made.with_notice("messages_merged")
        if any(turn.reasoning and not conversation.messages[at].get("reasoning_content") for at, turn in turns.items()):
            made = made.with_notice("reasoning_restored")
        if not (kept or is_mended):
            return made
        return replace(made, turns=tuple(map(_result_of, kept.values())), is_irregular=made.is_irregular or is_mended)

    def around_gap(self, prefix: str, suffix: str, add_special_tokens: bool, limit: PromptLimit) -> Prompt:
        """Asks for the text between the two. The markers are the gateway's, so any in the texts stay text."""
        if (form := self._infill) is None:
            raise unsupported("suffix", "this model's tokenizer has no fill-in-the-middle tokens")
        limit.check_characters(len(prefix) + len(suffix))
        before, lost = self.encoder.encode([prefix], limit)
        before, after = [self.markers.ids[form.prefix], *before], [self.markers.ids[form.suffix]]
        lost |= self._encode_onto(after, [suffix], limit)
        ids = after + before if form.suffix_first else before + after
        ids += [self.markers.ids[form.middle]] if form.middle else []
        ids = self._with_special_tokens(ids) if add_special_tokens else ids
        return Prompt(ids, notices=("characters_lost",) if lost else ())

    def _prompt_with(
        self,
        guarded: Conversation,
        guard: str,
        images: list[Image],
        unfinished: bool,
        open_turns: int,
        skip_reasoning: bool,
        limit: PromptLimit,
        turns: dict[int, KeptTurn],
    ) -> Prompt | dict[int, Miss]:
        """The prompt with these kept turns, or those of them that cannot be put in."""
        assert self.format is not None and self.splicer is not None and self._renderer is not None
        last = len(guarded.messages) - 1
        if continues := turns.get(last) if unfinished else None:
            guarded = replace(guarded, messages=guarded.messages[:-1], add_generation_prompt=True)
            open_turns -= 1
        render = partial(self._renderer.render, guard, limit, unfinished and not continues, open_turns, images)
        try:
            shown = self.splicer.with_stand_ins(guarded, turns, guard) if turns else guarded
            (text, notices, shown_images), changes = first_accepted(shown, render)
        except ApiError:
            if not turns:
                raise
            return dict.fromkeys(turns, "template")
        if len(text) > (_BRIEF_CHARACTERS_FAST if self.encoder.is_fast else _BRIEF_CHARACTERS):
            require_thread()
        spliced = Spliced([], text, {})
        if turns:
            spliced = self.splicer.splice(
                text, turns, guard, partial(self._pieces, guard=guard), last if continues else -1
            )
            if spliced.misses:
                return spliced.misses
        text = spliced.rest
        in_reasoning, in_answer = self._is_in_reasoning(text), bool(self._answer_open)
        in_answer &= text.rstrip().endswith(self._answer_open)
        is_closed = in_answer or "".join(text[-_ENDING_CHARACTERS:].split()).endswith(self.format.closed_ending)
        may_reason = in_reasoning or (self.format.expects_reasoning and guarded.add_generation_prompt and not is_closed)
        if continues:
            may_reason = in_reasoning = continues.cut == "reasoning"
        elif skip_reasoning and may_reason:
            text += writer.close_reasoning(self.format.description, is_open=in_reasoning)
            in_reasoning = may_reason = False
            notices.append("reasoning_skipped")

        pieces, ids, lost = self._pieces(text, guard), list[int](), False
        for before, turn in spliced.turns:
            lost |= self._encode_onto(ids, before, limit)
            limit.check_tokens(len(ids) + len(turn.packed_ids) // 4)
            ids += turn.ids
        settled = len(ids)
        lost |= self._encode_onto(ids, pieces, limit)
        if self.has_doubled_bos(ids):
            del ids[0], (spliced.turns[0][0] if turns else pieces)[:2]
            settled = max(0, settled - 1)
        if turns and self.image_id is not None and ids.count(self.image_id) != len(shown_images):
            return dict.fromkeys(turns, "template")
        ids = self._with_special_tokens(ids) if self.files.is_encoder_decoder else ids
        notices += (*changes, "characters_lost") if lost else changes
        prompt = Prompt(
            ids,
            pieces,
            not unfinished,
            in_reasoning,
            tuple(notices),
            may_reason,
            in_answer,
            (),
            shown_images,
            is_irregular=bool(changes or lost),
        )
        if not turns:
            return prompt
        checksum = checksum_of(before for before, _ in spliced.turns)
        return replace(prompt, earlier=tuple(spliced.turns), settled=settled, continues=continues, checksum=checksum)

    def _encode_onto(self, ids: list[int], pieces: list[str], limit: PromptLimit = NO_LIMIT) -> bool:
        """Gives whether characters were lost."""
        new, lost = self.encoder.encode(pieces, limit)
        vocabulary = self.vocabulary
        if ids and pieces[0] and vocabulary.adds_space:
            spaces = len(pieces[0]) - len(pieces[0].lstrip(" "))
            if vocabulary.decode(new[: spaces + 1]).startswith(" " * (spaces + 1)):
                new[:1] = vocabulary.spell(vocabulary.bytes_of(new[0])[1:])  # SentencePiece took it for a text's start
        ids += new
        limit.check_tokens(len(ids))
        return lost

    def written(self, write: Callable[..., str], *values: Any) -> list[str]:
        """The pieces of `write(*values)`, in which the values stay text."""
        guard = self.markers.choose_guard(values)
        return self._pieces(write(*(self.markers.guard(value, guard) for value in values)), guard)

    def continued(self, prompt: Prompt, sampled: list[int], pieces: list[str]) -> Prompt:
        """The prompt, then ids that the model wrote, then pieces that the gateway writes."""
        ids = prompt.ids + sampled
        self._encode_onto(ids, pieces)
        return replace(prompt, ids=ids, pieces=joined(joined(prompt.pieces or [""], self.pieces_of(sampled)), pieces))

    def pieces_of(self, ids: list[int]) -> list[str]:
        pieces = [""]
        for is_marker, run in groupby(ids, self.marker_ids.__contains__):
            if is_marker:
                pieces += [piece for id_ in run for piece in (self.vocabulary.decode([id_]), "")]
            else:
                pieces[-1] += self.vocabulary.decode(run)
        return pieces

    def reencoded(self, prompt: Prompt) -> Prompt:
        """A continued prompt, with the ids that its text gives after the last kept turn."""
        ids = prompt.ids[: prompt.settled]
        self._encode_onto(ids, prompt.pieces or [""])
        return replace(prompt, ids=self._with_special_tokens(ids) if self.files.is_encoder_decoder else ids)

    def as_text(self, prompt: Prompt) -> Prompt:
        """With all its pieces, and the ids that their text gives: what a backend that takes text makes of it."""
        pieces = [""]
        for part in (
            *(each for before, turn in prompt.earlier for each in (before, self.pieces_of(turn.ids))),
            prompt.pieces or [""],
        ):
            pieces[-1:] = [pieces[-1] + part[0], *part[1:]]
        return self.reencoded(replace(prompt, pieces=pieces, earlier=(), settled=0))

    def has_doubled_bos(self, ids: list[int]) -> bool:
        bos = self.markers.ids.get(self.files.special_token("bos_token") or "")
        return ids[:2] == [bos, bos]

    def _pieces(self, text: str, guard: str) -> list[str]:
        pieces = self.markers.pattern.split(text)
        return [piece.replace(guard, "") for piece in pieces] if guard in text else pieces

    def _is_in_reasoning(self, text: str) -> bool:
        """Whether the block's opening is the prompt's last marker. Instructions may mention it earlier."""
        if not self._reasoning.open:
            return False
        opens, closes = (map(str.strip, alternatives(each)) for each in (self._reasoning.open, self._reasoning.close))
        after = min((text.rpartition(open_)[2] for open_ in opens if open_ in text), key=len, default=None)
        return (
            after is not None and not any(close in after for close in closes) and not self.markers.pattern.search(after)
        )


def _analysed(
    template: ChatTemplate, model: ModelConfig, files: ModelFiles, vocabulary: Vocabulary
) -> TemplateAnalysis:
    """Also has the template supplied with what it does not write itself."""
    ends = {vocabulary.decode([id_]) for id_ in declared_stop_ids(files, vocabulary)}
    found = find_format(
        template, model, vocabulary.added.values(), ends, files.tokenizer_config.get("response_template")
    )
    for form in found.description.calls[:1]:
        if not found.shows_calls:
            template.supply.append(partial(history.with_calls_as_text, form=form))
        if not (found.shows_calls or found.lists_tools):
            template.supply.append(history.with_results_as_text)
        if not found.lists_tools:
            template.supply.append(partial(history.with_tools_listed, form=form))
    return found


def _turns_since_question(messages: list[Message]) -> int:
    roles = (message["role"] for message in reversed(messages))
    return list(takewhile("user".__ne__, roles)).count("assistant")


def _result_of(kept: KeptTurn | Miss) -> TurnResult:
    if isinstance(kept, KeptTurn):
        return "backend" if kept.is_respelt else "exact"
    return kept
