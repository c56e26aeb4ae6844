"""A scripted model that counts, and that carries on from wherever its prompt has got to, as a real one would."""

from tests.support.scripted import Script

TEXT = "".join(f" {number}" for number in range(12)) + " 篇🪿."


def counting(engine, **faults):
    reply = engine.encode(TEXT)
    opening = engine.encode("<|im_start|>assistant\n")

    def script(body):
        prompt = body["prompt"]
        written = next(n for n in range(len(reply) + 1) if prompt[-n - len(opening) :] == opening + reply[:n])
        return Script(reply[written:], **faults)

    engine.script = script
    return engine
