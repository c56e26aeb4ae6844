"""Behind a split, a conversation stays with the model that wrote its latest kept turn. Any other is placed afresh."""

from msgspec.structs import replace

from gateway.access.caller import Caller
from gateway.fleet.fleet import Fleet
from gateway.fleet.names import Target
from gateway.fleet.served import ChatModel
from gateway.pipeline.defaults import with_defaults
from gateway.pipeline.turns.finding import History
from gateway.types.conversation import Conversation
from gateway.types.job import Job

_NOT_WRITTEN_HERE = ("unknown", "edited", "other_model", "store_unavailable")


async def targets_of(fleet: Fleet, job: Job, caller: Caller) -> list[Target]:
    sides = fleet.names.targets(job.model, caller.key)
    if len(sides) < 2 or job.preferred_model or not isinstance(job.input, Conversation):
        return fleet.targets_of(job, caller.key)
    latest, is_kept = dict[str, int](), False
    for side in sides:
        if not isinstance(model := fleet.models.get(side.model), ChatModel):
            continue
        layers = [layer for layer in (side.defaults, model.config.defaults) if layer]
        if History.is_kept(with_defaults(job, layers), model, caller):
            found = (await History(job, model, side.name, caller).find()).found
            is_kept = "store_unavailable" not in found.values()
            latest[side.name] = max((at for at, turn in found.items() if turn not in _NOT_WRITTEN_HERE), default=-1)
    afresh = fleet.targets_of(job, caller.key, by_opening=not is_kept)
    if max(latest.values(), default=-1) == latest.get(afresh[0].name, -1):
        return afresh
    return fleet.targets_of(replace(job, preferred_model=max(latest, key=latest.__getitem__)), caller.key)
