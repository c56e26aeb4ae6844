import json

from gateway.api.anthropic.reply import MessageReply
from gateway.types.update import Update


def test_message_start_counts_the_prompt_with_its_images():
    first = Update(0, [], [], None, None, prompt_ids=[7] * 10, prompt_tokens=1010)
    _, _, data = MessageReply("id", "chat", []).events(first).partition(b"data: ")
    assert json.loads(data)["message"]["usage"]["input_tokens"] == 1010
