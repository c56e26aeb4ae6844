"""Guards a whole conversation, so that none of its text can become a control token."""

from gateway.config.reply_format import Block, written
from gateway.prompt.image_marks import marked_text
from gateway.prompt.markers import GuardInUseError, Markers
from gateway.types.conversation import Conversation, Message
from gateway.types.image import Image


class Guarder:
    def __init__(self, markers: Markers, inline_reasoning: Block | None) -> None:
        """`inline_reasoning` is the block that the template looks for in the assistant's text, if it does."""
        self._markers = markers
        block = inline_reasoning
        self._inline = (written(block.open).strip(), written(block.close).strip()) if block else None

    def guarded(self, conversation: Conversation) -> tuple[Conversation, str, list[Image]]:
        """Also gives the guard, and the images for which its marks stand."""
        try:
            return self._with(conversation, self._markers.usual_guard)
        except GuardInUseError:
            messages = [message | {"images": None, "kept": None} for message in conversation.messages]
            texts = messages, conversation.tools, conversation.template_kwargs
            return self._with(conversation, self._markers.choose_guard(texts))

    def _with(self, conversation: Conversation, guard: str) -> tuple[Conversation, str, list[Image]]:
        kwargs, images = conversation.template_kwargs, list[Image]()
        guarded = Conversation(
            [self._message(message, guard, images) for message in conversation.messages],
            self._markers.guard_tools(conversation.tools, guard),
            kwargs and {name: self._markers.guard(value, guard) for name, value in kwargs.items()},
            conversation.add_generation_prompt and not conversation.continue_final_message,
        )
        return guarded, guard, images

    def _message(self, message: Message, guard: str, images: list[Image]) -> Message:
        markers = self._markers
        guarded = {
            key: value if key == "role" else markers.guard(value, guard)
            for key, value in message.items()
            if key not in ("kept", "images")
        }
        if message.get("images"):
            guarded["content"] = marked_text(message, guard, markers.guard_text, images)
        if self._inline and message["role"] == "assistant":
            # Templates split the assistant's history at these markers, so they must be able to see them.
            open_, close = self._inline
            space, opened, rest = message["content"].partition(open_)
            thought, closed, answer = rest.partition(close)
            if opened and closed and not space.strip():
                thought, answer = (markers.guard_text(part, guard) for part in (thought, answer))
                guarded["content"] = f"{space}{open_}{thought}{close}{answer}"
        return guarded
