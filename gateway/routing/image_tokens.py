"""Asks replicas how many tokens images take. The rule differs by family and by an engine's settings."""

import asyncio

from cachetools import LRUCache
from msgspec.structs import replace

from gateway.backends.base import BackendError, BusyError, StalledError
from gateway.model.image_files import blank_image
from gateway.replicas.replica import Replica
from gateway.routing.request import image_refusal
from gateway.routing.scheduler import Scheduler, why_not
from gateway.routing.slot import as_api_error, report_failure
from gateway.telemetry.record import RequestRecord
from gateway.types.image import Image, ImageProfile

_REMEMBERED_SIZES = 4096


class ImageCounter:
    """Only an image's size matters, so a replica is shown a blank one, and each size is asked for once."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._known: LRUCache[tuple[ImageProfile, tuple[int, int]], int] = LRUCache(_REMEMBERED_SIZES)

    def ready_replicas(self) -> list[Replica]:
        """Those that can see. Raises if there is none."""
        refusals = {replica: image_refusal(replica) for replica in self._scheduler.replicas}
        if ready := [replica for replica, refusal in refusals.items() if not refusal and replica.state == "ready"]:
            return ready
        raise why_not(refusals)

    async def counted(self, image: Image, record: RequestRecord) -> Image:
        """With its tokens for each profile that a replica could answer for."""
        added: dict[ImageProfile, int] = {}
        failure = BackendError("it no longer takes images")
        for replica in sorted(self.ready_replicas(), key=lambda r: (r.suspect, r.counting.locked(), r.in_flight)):
            if (profile := replica.status.image_profile) and profile not in added:
                try:
                    added[profile] = self._known.get((profile, image.size)) or await self._ask(replica, profile, image)
                except BackendError as error:
                    report_failure(self._scheduler, replica, failure := error, record)
        if not added:
            raise as_api_error(failure, "No replica could count an image.")
        return replace(image, added_tokens=added)

    async def _ask(self, replica: Replica, profile: ImageProfile, image: Image) -> int:
        """One at a time. A count takes no slot, since it does not run the model."""
        config, key = self._scheduler.config, (profile, image.size)
        try:
            await asyncio.wait_for(replica.counting.acquire(), config.queue_timeout_seconds)
        except TimeoutError:
            raise BusyError("other images are waiting to be counted") from None
        try:
            if key not in self._known:
                blank = await asyncio.to_thread(blank_image, image.size, image.placeholder)
                async with asyncio.timeout(config.first_token_timeout_seconds):
                    added = await replica.backend.count_image(blank) - profile.frame
                if added <= 0:
                    raise BackendError("the engine counts no tokens for an image")
                self._known[key] = added
            return self._known[key]
        except TimeoutError:
            raise StalledError(f"no count of an image came in {config.first_token_timeout_seconds:g} s") from None
        finally:
            replica.counting.release()
