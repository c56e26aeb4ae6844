"""A stream that is behind gets all that is waiting in one delta."""

from gateway.types.generation import Delta


def absorb(delta: Delta, later: Delta) -> bool:
    """Adds the tokens of `later` to `delta`, unless it tells more than tokens or the two would not line up."""
    has_news = later.finish or later.prompt_logprobs or later.prompt_tokens not in (None, delta.prompt_tokens)
    if has_news or later.notices or later.unreported or later.cached_tokens is not None or not delta.ids:
        return False
    if delta.logprobs is not None and later.logprobs is not None and len(later.logprobs) == len(later.ids):
        delta.logprobs.extend(later.logprobs)
    elif delta.logprobs is not None or later.logprobs is not None:
        return False
    delta.ids.extend(later.ids)
    return True
