"""Renders a guarded conversation, and finds what the template would leave out of it."""

from functools import cached_property

from msgspec.structs import replace

from gateway.formats.thought_fields import shows_thoughts
from gateway.prompt.image_marks import marked_numbers
from gateway.prompt.limit import PromptLimit
from gateway.prompt.omissions import OmissionFinder
from gateway.prompt.template import ChatTemplate
from gateway.types.conversation import Conversation
from gateway.types.errors import invalid
from gateway.types.image import Image
from gateway.types.notice import Notice


class Renderer:
    def __init__(self, template: ChatTemplate, omissions: OmissionFinder, placeholder: str | None) -> None:
        self._template, self._omissions, self._placeholder = template, omissions, placeholder

    def render(
        self,
        guard: str,
        limit: PromptLimit,
        unfinished: bool,
        open_turns: int,
        images: list[Image],
        conversation: Conversation,
    ) -> tuple[str, list[Notice], tuple[Image, ...]]:
        """Raises if the template refuses the conversation, or would leave out a message, a call or an image."""
        if unfinished:
            text = self._render_unfinished(conversation, guard, limit)
        else:
            text = self._template.render(conversation, guard, limit)
        omitted = self._omissions.find(conversation)
        if omitted.whole is not None:
            role = conversation.messages[omitted.whole]["role"]
            problem = f"the model's chat template would drop this {role} message"
            raise invalid(f"messages[{omitted.whole}]", problem, "message_dropped")
        # Reshaping may have changed their order.
        shown = tuple(images[number] for number in marked_numbers(conversation, guard)) if images else ()
        if images and not (self._placeholder and len(images) == len(shown) == text.count(self._placeholder)):
            raise invalid("messages", "the model's chat template would drop an image", "message_dropped")
        # A template that drops the reasoning of turns before the last question shows its model what it was trained on.
        later = omitted.turns_after_lost_thought
        lost_thought = later is not None and (later < open_turns or not self._shows_thoughts)
        lost: dict[Notice, object] = {"content_dropped": omitted.partial or lost_thought, "name_dropped": omitted.names}
        if self._template.results_as_parts:
            lost["messages_merged"] = any(message["role"] == "tool" for message in conversation.messages)
        return text, [notice for notice, applies in lost.items() if applies], shown

    @cached_property
    def _shows_thoughts(self) -> bool:
        return shows_thoughts(self._template)

    def _render_unfinished(self, conversation: Conversation, guard: str, limit: PromptLimit) -> str:
        """Renders the last message with a sign at its end, and cuts there."""
        *earlier, last = conversation.messages
        field = "reasoning_content" if not last["content"] and last.get("reasoning_content") else "content"
        sign = f"End{guard}Here"
        unfinished = replace(conversation, messages=[*earlier, last | {field: last[field] + sign}])
        text, found, _ = self._template.render(unfinished, guard, limit).rpartition(sign)
        if not found:
            raise invalid("continue_final_message", f"the model's chat template does not render `{field}`")
        return text
