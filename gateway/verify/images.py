"""Shows a replica an image. An engine that drops it still answers, so the check reads the prompt's token count."""

import asyncio
from contextlib import aclosing

from gateway.backends.base import Backend
from gateway.model.image_files import blank_image
from gateway.prompt.prompter import Prompter
from gateway.types.conversation import Conversation
from gateway.types.generation import Generation, Sampling
from gateway.types.image import ImagePart, ImageProfile
from gateway.verify.live import Result, Subject
from gateway.verify.report import Finding

# The first is also run through the model. It is wide, since models that cut images into tiles then need few.
_SMALL, _LARGE = (224, 56), (2400, 1800)


async def check_images(replica: Subject, prompter: Prompter) -> Result:
    assert prompter.image_id is not None
    if not (backend := replica.backend).takes_images:
        return Result([Finding("images", "not checked", f"a {backend.context.config.type} backend gets no images")])
    small, large = [await asyncio.to_thread(blank_image, size, prompter.image_id) for size in (_SMALL, _LARGE)]
    message = {"role": "user", "content": "Hi", "images": [ImagePart(0, "", "", "", image=small)]}
    prompt = prompter.from_conversation(Conversation([message]))
    generation = Generation(ids=prompt.ids, images=prompt.images, max_tokens=1, sampling=Sampling(temperature=0))
    async with aclosing(backend.generate(generation)) as deltas:
        added = max([delta.prompt_tokens or 0 async for delta in deltas], default=0) - len(prompt.ids)
    if added <= 0:
        return Result([_warning(backend, "an image adds no tokens to the prompt, so the model does not get it")])
    frame = await backend.count_image(small) - added
    profile = ImageProfile(frame, added, await backend.count_image(large) - frame)
    summary = f"an image of {_LARGE[0]} by {_LARGE[1]} pixels takes {profile.large + 1} tokens"
    return Result([Finding("images", "passed", summary)], image_profile=profile)


def images_error_finding(backend: Backend, problem: str) -> Finding:
    return _warning(backend, f"a request with an image failed: {problem}")


def _warning(backend: Backend, summary: str) -> Finding:
    return Finding("images", "warning", summary, cause="The engine does not take images.", fix=backend.images_fix)
