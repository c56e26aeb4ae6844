"""Loads a job's images within the model's limits, and has them counted, before its prompt is made."""

import asyncio
import hashlib
from functools import partial

from msgspec.structs import replace

from gateway.access.caller import Caller
from gateway.access.held_bytes import HeldBytes
from gateway.backends import backend_class
from gateway.config.schema import ImagesConfig
from gateway.fleet.served import ChatModel
from gateway.model.image_files import BadImageError, TooManyPixelsError, read_image
from gateway.pipeline.image_notes import within_image_count
from gateway.pipeline.image_urls import TooManyBytesError, allowed_url, decode_data_url, fetch, is_data_url, not_fetched
from gateway.types.conversation import Conversation
from gateway.types.errors import ApiError, invalid, unsupported
from gateway.types.image import Image, ImagePart
from gateway.types.job import ResolvedJob


async def with_images(job: ResolvedJob, model: ChatModel, caller: Caller) -> ResolvedJob:
    if not isinstance(job.input, Conversation) or not job.input.image_parts:
        return job
    chat = within_image_count(job.input, _most_images(model), trims=job.trim_history)
    if chat is not job.input:
        caller.record.notify("content_dropped")
    if not (parts := chat.image_parts):
        return replace(job, input=chat)
    config, placeholder = model.config.images, _require_vision(model, parts)
    model.image_counter.ready_replicas()  # nothing is fetched or decoded for a request that cannot be served
    files = await _files_of(parts, config, caller)
    if (seen := caller.record.image_digests) is not None:
        found = await caller.run(lambda: [hashlib.sha256(file).hexdigest()[:32] for file in files])
        if found[: len(seen)] != seen:
            caller.record.notify("image_changed")
        seen += found[len(seen) :]
    images = await caller.run(partial(_read_all, parts, files, placeholder, config, caller.shared.held))
    counted = iter([await model.image_counter.counted(image, caller.record) for image in images])
    if any(part.wants_low_detail for part in parts):
        caller.record.notify("parameter_ignored")
    messages = [
        message | {"images": [replace(part, url="", image=next(counted)) for part in message["images"]]}
        if "images" in message
        else message
        for message in chat.messages
    ]
    return replace(job, input=replace(chat, messages=messages))


def _most_images(model: ChatModel) -> int:
    can_see = any(backend_class(backend.type).takes_images for backend in model.config.backends)
    return model.config.images.max_count if can_see and model.prompter.image_id is not None else 0


def _require_vision(model: ChatModel, parts: list[ImagePart]) -> int:
    """Gives the model's placeholder."""
    prompter, most = model.prompter, model.config.images.max_count
    if prompter.files.has_vision and prompter.image_id is None:
        raise unsupported(parts[0].place, "this model's chat template has no place for an image")
    if prompter.image_id is None or not most:
        raise unsupported(parts[0].place, "this model takes no images")
    if len(parts) > most:
        problem = f"the request has {len(parts)} images, and the model's `images.max_count` is {most}"
        raise invalid(parts[most].place, problem, "too_many_images")
    return prompter.image_id


async def _files_of(parts: list[ImagePart], config: ImagesConfig, caller: Caller) -> list[bytes]:
    for part in parts:
        if not is_data_url(part.url):
            allowed_url(part.url, config, part.place)
    files, room = [], config.max_bytes
    deadline = asyncio.get_running_loop().time() + config.fetch_timeout_seconds
    for part in parts:
        try:
            if is_data_url(part.url):
                files.append(await caller.run(partial(decode_data_url, part, room)))
                caller.hold(len(files[-1]))
            else:
                async with asyncio.timeout_at(deadline):
                    files.append(await fetch(part, config, room, caller.hold))
        except TooManyBytesError:
            raise _too_large(part, "bytes", config.max_bytes) from None
        except TimeoutError:
            raise not_fetched(part, f"the request's images took over {config.fetch_timeout_seconds:g} s") from None
        room -= len(files[-1])
    return files


def _read_all(
    parts: list[ImagePart], files: list[bytes], placeholder: int, config: ImagesConfig, held: HeldBytes
) -> list[Image]:
    images, room = [], config.max_pixels
    for part, data in zip(parts, files, strict=True):
        try:
            images.append(image := read_image(data, placeholder, room, held.borrowed))
        except TooManyPixelsError:
            raise _too_large(part, "pixels", config.max_pixels) from None
        except BadImageError as error:
            raise invalid(part.place, str(error), "invalid_image") from None
        room -= image.size[0] * image.size[1]
    return images


def _too_large(part: ImagePart, unit: str, most: int) -> ApiError:
    problem = f"with this one, the request's images have more than {most} {unit}, the model's `images.max_{unit}`"
    return invalid(part.place, problem, "image_too_large")
