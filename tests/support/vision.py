"""Pictures, a model folder with a place for them, and a scripted engine that counts them."""

import base64
import io
import math

from aiohttp import web
from PIL import Image

from tests.support import folders
from tests.support.scripted import Script, ScriptedEngine

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
# Like Gemma's, it insists that the speakers take turns. Like Qwen's, it writes the placeholder between two markers.
TEMPLATE = """{%- for message in messages if message.role != 'system' %}
{%- if (message.role == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('roles must alternate') }}{% endif %}
{%- endfor %}
{%- for message in messages %}{{ '<|im_start|>' + message.role + '\\n' }}
{%- if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}
{{- '<|see|><image><|seen|>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}{{ '<|im_end|>\\n' }}
{%- endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""
SHOWN = "<|see|><image><|seen|>"


def picture(size=(64, 32), colour="red", kind="PNG", mode="RGB", **options):
    Image.new(mode, size, colour).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def as_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def opened(url):
    return Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))


def turn(*parts, role="user", **fields):
    """A message of texts, files and ready-made parts."""
    parts = [linked(as_url(part)) if isinstance(part, bytes) else part for part in parts]
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"role": role, "content": content, **fields}


def linked(url, **fields):
    return {"type": "image_url", "image_url": {"url": url, **fields}}


def vision_folder(tmp_path, template=TEMPLATE):
    folder = folders.model_folder(tmp_path, "qwen3", None)
    with folders.edited(folder, "tokenizer.json") as spec:
        folders.add_tokens(spec, ["<|see|>", "<|seen|>", "<image>"])
    placeholder = spec["added_tokens"][-1]["id"]
    folders.update(folder, "config.json", vision_config={}, image_token_id=placeholder, vocab_size=placeholder + 1)
    (folder / "chat_template.jinja").write_text(template)
    return folder


class SeeingEngine(ScriptedEngine):
    """An image adds one token for each patch of `patch` by `patch` pixels.

    `refuses` is the status of the route for images. With `drops`, that route answers as if it had got none.
    """

    def __init__(self, folder, *, patch=16, refuses=None, drops=False, **options):
        self.patch, self.refuses, self.drops = patch, refuses, drops
        self.counted = []  # the sizes of images
        super().__init__(folder, **options)

    @property
    def last_images(self):
        return [opened(part["url"]) for part in self.requests[-1]["content_parts"]]

    def _added(self, url):
        return math.prod(math.ceil(side / self.patch) for side in opened(url).size)

    def _routes(self):
        return [*super()._routes(), web.post("/inference/v1/generate", self._generate)]

    async def _tokenize(self, request):
        if "messages" not in (body := await request.json()) or isinstance(body["messages"][0]["content"], str):
            return await super()._tokenize(request)
        url = body["messages"][0]["content"][0]["image_url"]["url"]
        self.counted.append(opened(url).size)
        return web.json_response({"tokens": [1] * (9 + self._added(url))})

    async def _generate(self, request):
        if self.refuses:
            return web.Response(status=self.refuses)
        body = await request.json()
        body |= body["sampling_params"] | {"prompt": body["token_ids"]}
        body["structured_outputs"] = body["structured_outputs"] or {}
        is_probe = opened(body["content_parts"][0]["url"]).mode == "1"
        script = Script() if is_probe else self._script_for(request, body)
        added = 0 if self.drops else sum(self._added(part["url"]) for part in body["content_parts"])
        return await self._follow(script, request, body | {"prompt": body["token_ids"] + [0] * added})
