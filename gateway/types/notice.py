"""What the gateway changed in a request or a reply, or could not do. `RequestRecord.notify` tells the client."""

from typing import Literal

Notice = Literal[
    Literal["parameter_ignored", "priority_clamped", "max_tokens_clamped", "effort_adjusted", "tool_dropped"],
    # Of the prompt:
    Literal["history_trimmed", "messages_merged", "tools_completed", "content_dropped", "name_dropped"],
    Literal["image_changed", "reasoning_restored", "billing_header_dropped"],
    Literal["characters_lost", "markers_neutralized", "input_truncated", "prefix_missing", "reasoning_skipped"],
    # Of the reply:
    Literal["reasoning_capped", "call_regenerated", "strict_not_enforced", "schema_relaxed", "logprobs_processed"],
    Literal["schema_narrowed", "schema_bound_reached", "prompt_not_penalized"],
    Literal["model_fallback", "response_not_stored", "schema_broken", "bytes_replaced", "sampling_restarted"],
    Literal["unexplained_marker", "unverified", "reply_retokenized"],
]
Notices = tuple[Notice, ...]
FatalNotices = bool | Notices  # all, none, or these
