"""What a name in a request stands for. Every route and command resolves names here. No I/O."""

import hashlib
import math
from collections.abc import Mapping, Sequence

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gateway.config.schema import AliasConfig, Defaults, KeyConfig, ModelConfig
from gateway.types.conversation import Conversation, identity_of
from gateway.types.errors import ApiError, invalid, no_replica
from gateway.types.pooling import Task


class Target(Struct, frozen=True):
    name: str  # one of the model's `served_names`
    model: str  # the entry of `models` that serves it
    alias: AliasConfig | None = None

    @property
    def defaults(self) -> Defaults | None:
        return self.alias.defaults if self.alias else None


class Names:
    def __init__(
        self,
        models: Sequence[ModelConfig] = (),
        aliases: Sequence[AliasConfig] = (),
        tasks: Mapping[str, Task] | None = None,
    ) -> None:
        """`tasks` has those of the models whose files have been read."""
        self._tasks = tasks or {}
        self.aliases = {alias.name: alias for alias in aliases}
        patterns = (alias for alias in aliases if alias.is_pattern)
        self._patterns = sorted(patterns, key=lambda alias: -len(alias.name.replace("*", "")))  # the narrowest first
        self._models = {name: model.name for model in models for name in model.served_names}

    @property
    def is_starting(self) -> bool:
        return not self._models

    def allowed(self, key: KeyConfig | None) -> list[str]:
        """Patterns too, and each name on the key's own list that a pattern serves."""
        matched = (name for name in (key and key.models) or () if self.targets(name))
        names = dict.fromkeys((*self._models, *self.aliases, *matched))
        return [name for name in names if key is None or key.allows(name)]

    def listed(self, key: KeyConfig | None) -> list[str]:
        """For clients to choose from. A pattern works as a name, and is offered only where there is no other."""
        allowed, patterns = self.allowed(key), {alias.name for alias in self._patterns}
        return [name for name in allowed if name not in patterns] or allowed

    def reachable(self, key: KeyConfig | None) -> set[str]:
        """The models and adapters that may answer the key. A fallback is used only if the key lists it anyway."""
        return {target.name for name in self.allowed(key) for target in self.targets(name, key)}

    def only(self, key: KeyConfig | None) -> str | None:
        """The only model that the key may use. If it may use none directly, its only alias or adapter.

        Models for embeddings and rerank count only if the key has no other.
        """
        allowed = self.allowed(key)
        allowed = [name for name in allowed if self._generates(name)] or allowed
        models = [name for name in allowed if self._models.get(name) == name] or allowed
        return models[0] if len(models) == 1 else None

    def _generates(self, name: str) -> bool:
        return all(self._tasks.get(target.model, "generate") == "generate" for target in self.targets(name))

    def _default(self, key: KeyConfig | None) -> str:
        """The name to use for a request that has none, as on TGI's routes."""
        allowed = self.allowed(key)
        name = "tgi" if "tgi" in allowed else self.only(key)
        if name is None and allowed:
            problem = "is required when there are several. A request that names none gets the model or alias `tgi`"
            raise invalid("model", problem, "missing_required_parameter")
        return name or ""

    def targets(self, name: str, key: KeyConfig | None = None) -> list[Target]:
        """The targets of a name, without fallbacks: several for a weighted split, none for an unknown name.

        With no key, those of every key.
        """
        if name in self._models:
            return [Target(name, self._models[name])]
        alias = self.aliases.get(name) or next((each for each in self._patterns if each.matches(name)), None)
        if alias and alias.keys and key:
            alias = replace(alias, to=alias.keys.get(key.name, alias.to), keys={})
        return self.sides_of(alias) if alias else []

    def sides_of(self, alias: AliasConfig) -> list[Target]:
        return [Target(name, self._models[name], alias) for name in alias.sides]

    def resolve(
        self,
        name: str,
        key: KeyConfig | None,
        request_input: object = None,
        preferred: str | None = None,
        *,
        by_opening: bool = True,
    ) -> list[Target]:
        """The target that gets the request, then the fallbacks that the key may use. The input decides a split."""
        name = name or self._default(key)
        targets = self.targets(name, key)
        alias = targets[0].alias if targets else None
        if not targets or (key and not (key.allows(name) or (alias and key.allows(alias.name)))):
            raise self.not_found(name, key)
        if alias is None:
            return targets
        targets = [target for target in targets if target.name == preferred] or targets
        first = targets[0] if len(targets) == 1 else _target_for(_placed_by(request_input, by_opening), alias, targets)
        fallbacks = [each for each in alias.fallbacks if each != first.name and (key is None or key.allows(each))]
        return [first, *(Target(each, self._models[each], alias) for each in fallbacks)]

    def not_found(self, name: str, key: KeyConfig | None) -> ApiError:
        if self.is_starting:
            return no_replica("The gateway is starting.")
        names = ", ".join(self.allowed(key)) or "none"
        problem = f"does not exist, or this key may not use it. Available: {names}."
        error = ApiError(404, "model_not_found", f"The model `{name[:200]}` {problem}", param="model")
        error.summary = f"The model {problem}"  # for the log: a client may have put anything there
        return error


def _target_for(request_input: object, alias: AliasConfig, targets: list[Target]) -> Target:
    """Weighted rendezvous hashing: gateways agree, and a target that gains weight loses no conversation."""
    weights = alias.weights
    if request_input is None:
        return max(targets, key=lambda target: weights[target.name])
    opening = hashlib.sha256(msgspec.json.encode([alias.name, request_input])).digest()

    def score(target: Target) -> float:
        draw = int.from_bytes(hashlib.sha256(opening + target.name.encode()).digest()[:6])
        return weights[target.name] / -math.log((draw + 0.5) / 2**48)

    return max(targets, key=score)


def _placed_by(request_input: object, by_opening: bool) -> object:
    """What decides a split. The opening, up to the user's first message, is what all turns of a conversation share."""
    if not isinstance(request_input, Conversation):
        return request_input
    messages = request_input.messages
    first = next((at for at, message in enumerate(messages) if message["role"] == "user"), 0)
    return [identity_of(message) for message in (messages[: first + 1] if by_opening else messages)]
