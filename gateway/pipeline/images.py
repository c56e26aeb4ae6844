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
from gateway.pipeline.image_notes import CANNOT_SEE, TOO_LARGE, TOO_MANY, UNREADABLE, ImageSelection, Position
from gateway.pipeline.image_urls import TooManyBytesError, allowed_url, decode_data_url, fetch, is_data_url, not_fetched
from gateway.types.conversation import Conversation
from gateway.types.errors import ApiError, invalid, unsupported
from gateway.types.image import Image, ImagePart
from gateway.types.job import ResolvedJob

_INLINE_CHARACTERS = 2**17


async def with_images(job: ResolvedJob, model: ChatModel, caller: Caller) -> ResolvedJob:
    if not isinstance(job.input, Conversation) or not job.input.image_parts:
        return job
    most = most_images(model)
    selection = ImageSelection(job.input, trims=job.trim_history and most > 0)
    for position in list(selection.wanted)[most:]:
        selection.leave_out(position, TOO_MANY if most else CANNOT_SEE)
    images = await _loaded(selection, model, caller) if selection.wanted else {}
    if selection.reasons:
        caller.record.notify("content_dropped")
    if any(part.wants_low_detail for part in selection.wanted.values()):
        caller.record.notify("parameter_ignored")
    return replace(job, input=selection.conversation_with(images))


async def _loaded(selection: ImageSelection, model: ChatModel, caller: Caller) -> dict[Position, Image]:
    config = model.config.images
    placeholder = _require_vision(model, [part for _, part in sorted(selection.wanted.items())])
    model.image_counter.ready_replicas()  # nothing is fetched or decoded for a request that cannot be served
    files = await _files_of(selection, config, caller)
    if (seen := caller.record.image_digests) is not None:
        found = await caller.run(lambda: [_digest(files.get(position)) for position in selection.positions])
        if len(found) < len(seen) or any(old and new and old != new for old, new in zip(seen, found, strict=False)):
            caller.record.notify("image_changed")
        seen += found[len(seen) :]
    images = await caller.run(partial(_read_all, selection, files, placeholder, config, caller.shared.held))
    return {position: await model.image_counter.counted(image, caller.record) for position, image in images.items()}


def _digest(file: bytes | None) -> str:
    return "" if file is None else hashlib.sha256(file).hexdigest()[:32]


def most_images(model: ChatModel) -> int:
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


async def _files_of(selection: ImageSelection, config: ImagesConfig, caller: Caller) -> dict[Position, bytes]:
    for part in selection.wanted.values():
        if not is_data_url(part.url):
            allowed_url(part.url, config, part.place)
    files, room = {}, config.max_bytes
    deadline = asyncio.get_running_loop().time() + config.fetch_timeout_seconds
    for position, part in list(selection.wanted.items()):
        try:
            if is_data_url(part.url):
                files[position] = await caller.run(
                    partial(decode_data_url, part, room), inline=len(part.url) <= _INLINE_CHARACTERS
                )
                caller.hold(len(files[position]))
            else:
                async with asyncio.timeout_at(deadline):
                    files[position] = await fetch(part, config, room, caller.hold)
            room -= len(files[position])
        except TooManyBytesError:
            if not selection.leave_out(position, TOO_LARGE):
                raise _too_large(part, "bytes", config.max_bytes) from None
        except TimeoutError:
            raise not_fetched(part, f"the request's images took over {config.fetch_timeout_seconds:g} s") from None
    return files


def _read_all(
    selection: ImageSelection, files: dict[Position, bytes], placeholder: int, config: ImagesConfig, held: HeldBytes
) -> dict[Position, Image]:
    images, room = {}, config.max_pixels
    for position, part in list(selection.wanted.items()):
        try:
            images[position] = image = read_image(files[position], placeholder, room, held.borrowed)
            room -= image.size[0] * image.size[1]
        except TooManyPixelsError:
            if not selection.leave_out(position, TOO_LARGE):
                raise _too_large(part, "pixels", config.max_pixels) from None
        except BadImageError as error:
            if not selection.leave_out(position, UNREADABLE):
                raise invalid(part.place, str(error), "invalid_image") from None
    return images


def _too_large(part: ImagePart, unit: str, most: int) -> ApiError:
    problem = f"with this one, the request's images have more than {most} {unit}, the model's `images.max_{unit}`"
    return invalid(part.place, problem, "image_too_large")
