"""A scripted engine as a pod's process. It runs in the gateway's image, and dies at once on SIGTERM."""

import os
import signal
import sys
from types import ModuleType

sys.modules["pytest"] = ModuleType("pytest")  # the image lacks it, and the engine only imports it

from tests.support.counting import counting  # noqa: E402
from tests.support.scripted import Script, ScriptedEngine  # noqa: E402

engine = counting(ScriptedEngine(host="0.0.0.0", port=8000), delay=0.1)
count = engine.script
engine.script = lambda body: count(body) if "<|im_start|>" in engine.last_prompt else Script(" Paris.")
signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
signal.pause()
