"""The gateway that most of the page's tests share."""

from tests.support import folders
from tests.support.needs import SMOLLM2
from tests.support.process import Gateway
from tests.support.retrieval import MINILM
from tests.support.scripted import Script, ScriptedEngine
from tests.support.scripted_host import ScriptedHost
from tests.support.scripted_llamacpp import ScriptedLlamaCpp
from tests.support.scripted_pooler import ScriptedPooler
from tests.support.tgi_server import TgiServer
from tests.support.vision import SeeingEngine, vision_folder

MARKUP = '<img src="x" onerror="window.ran=1"><script>window.ran=1</script><b>&amp;</b>'
SMALL_CONTEXT, SMALL_OUTPUT = 200, 50
_CHATML_WITH_REASONING = (
    "{% for m in messages %}<|im_start|>{{ m.role + '\n' }}"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}<|im_end|>{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\n' }}{{ '<think>' if opens else '' }}{% endif %}"
)


class Site:
    """The model "chat" has `engine` and a quarantined TGI, and "small" has `tgi` and little room.

    "agent" has `engine` with an adapter, and a spare replica with other weights and none.
    The files of "broken" fail a check, "idle" is drained, "vectors" embeds, and "eyes" has `seeing`.
    "pair" has a default, and `engine` beside a replica that agrees. "cpp" has a llama.cpp, and "hosted" has `host`.
    """

    def __init__(self, stack, folder):
        self.engine = stack.enter_context(ScriptedEngine(context=131_072))
        self.tgi = stack.enter_context(TgiServer(context=SMALL_CONTEXT))
        wrong = stack.enter_context(TgiServer(_tokenizer_with_fewer_merges(folder)))
        template = folder / "template.jinja"
        template.write_text(_CHATML_WITH_REASONING)
        chat = {
            "name": "chat",
            "chat_template": str(template),
            "backends": [
                self.engine.backend(name="main", max_concurrency=4),
                wrong.backend(name="spill", tier=1, quantization="bitsandbytes-nf4"),
            ],
        }
        small = {"name": "small", "max_output_tokens": SMALL_OUTPUT, "backends": [self.tgi.backend(name=MARKUP)]}
        odd = stack.enter_context(ScriptedEngine())
        self.engine.adapters, odd.scoring_script = ["sql"], Script(logprob=-1.5)
        agent = {
            "name": "agent",
            "chat_template": str(template),
            "adapters": [{"name": "sql"}],
            "backends": [self.engine.backend(name="first"), odd.backend(name="odd", tier=1)],
        }
        (pins := folder / "pins.json").write_text(
            '[{"text": "你 好 and a few more words, for a table that is long\\n", "ids": [1]}]'
        )
        broken = {"name": "broken", "pins": str(pins), "backends": [self.engine.backend()]}
        pooler = stack.enter_context(ScriptedPooler())
        vectors = {"name": "vectors", "model": MINILM, "backends": [pooler.backend(name="pooler")]}
        idle = {"name": "idle", "backends": [self.engine.backend(name="leaving", drain=True)]}
        self.seeing = stack.enter_context(SeeingEngine(eyes_folder := vision_folder(folder)))
        eyes = {"name": "eyes", "model": str(eyes_folder), "backends": [self.seeing.backend(name="seeing")]}
        twin = stack.enter_context(ScriptedEngine())
        backends = [self.engine.backend(name="left"), twin.backend(name="right", tier=1)]
        pair = {"name": "pair", "defaults": {"temperature": 0.6}, "backends": backends}
        cpp = {"name": "cpp", "backends": [stack.enter_context(ScriptedLlamaCpp()).backend()]}
        self.host = stack.enter_context(ScriptedHost())
        own = (chat, small, agent, broken, vectors, idle, eyes, pair, cpp)
        shared = {"model": SMOLLM2, "routing": {"health_interval_seconds": 1}}
        config = {
            "models": [*(shared | model for model in own), self.host.model(defaults={"seed": 7})],
            "aliases": [
                {"name": "brief", "to": "agent", "defaults": {"max_reasoning_tokens": 3}},
                {"name": "safe", "to": "idle", "fallbacks": ["agent"]},
                {"name": "split", "to": {"chat": 19, "agent": 1}},
            ],
        }
        self.gateway = stack.enter_context(Gateway(folder / "gateway", config))
        self.wait_until_settled()

    def wait_until_settled(self):
        self.gateway.wait_for_states("ready", "quarantined", *["ready"] * 4, "draining", *["ready"] * 4)


def _tokenizer_with_fewer_merges(parent):
    folder = folders.copy_tokenizer(parent, "smollm2")
    spec = folders.read(folder, "tokenizer.json")
    del spec["model"]["merges"][3000:]
    folders.write(folder, "tokenizer.json", spec)
    return folder
