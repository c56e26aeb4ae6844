"""What to write in place of each key of a LiteLLM proxy's file."""

from collections.abc import Iterator

from gateway.config.schema import Defaults

# Those that hold further keys.
_SECTIONS = {
    "model_list": "`models`, with one entry for each name",
    "litellm_params": "an entry of `models[].backends`, or `models[].upstream` for a hosted model",
    **dict.fromkeys(("model_info", "litellm_settings", "router_settings", "general_settings"), ""),
    **dict.fromkeys(("cache_params", "extra_body"), ""),
}
_OURS = {
    "model_name": "`models[].name`, or `aliases[].name` for a pattern",
    "model": "`models[].model`, which is the Hub id without a provider, or `upstream.model`",
    "api_base base_url": "`backends[].url` without /v1, or `upstream.url`",
    "api_key": "`backends[].api_key` or `upstream.api_key`, with ${NAME} for os.environ/NAME",
    "custom_llm_provider": "`backends[].type`",
    "custom_tokenizer": "`models[].tokenizer`",
    "rpm rpm_limit": "`keys[].requests_per_minute`",
    "tpm tpm_limit": "`keys[].tokens_per_minute`",
    "max_parallel_requests default_max_parallel_requests": "`max_concurrency`, of a backend or of a key",
    "global_max_parallel_requests": "`backends[].max_concurrency`",
    "max_budget budget_duration": "`keys[].tokens_per_day` or `keys[].tokens_per_month`",
    "duration": "`keys[].expires`",
    "key_alias": "`keys[].name`",
    "master_key": "an entry of `keys` with `admin: true`",
    "database_url": "`keys`, since there is no database",
    "order": "`backends[].tier`",
    "weight": "weights in `aliases[].to`",
    "model_group_alias model_alias_map": "`aliases`",
    "fallbacks context_window_fallbacks default_fallbacks": "`aliases[].fallbacks`",
    "timeout request_timeout": "`server.request_timeout_seconds`",
    "stream_timeout": "`models[].routing.first_token_timeout_seconds`",
    "num_retries max_retries": "`models[].routing.max_attempts`, which counts the first try too",
    "health_check_interval background_health_checks": "`models[].routing.health_interval_seconds`",
    "drop_params": "`server.unknown_parameters: ignore`",
    "max_request_size_mb": "`server.max_body_bytes`",
    "redis_host redis_port redis_password redis_url": "`redis_url`, at the top level",
    "mode": "`models[].task`",
    "max_input_tokens": "`models[].context_length`",
    "max_output_tokens": "`models[].max_output_tokens`",
    "max_completion_tokens": "`models[].defaults.max_tokens`",
    "guided_json": "`models[].defaults.response_format`",
    "guided_regex guided_choice guided_grammar": "`models[].defaults.structured_outputs`",
    "ssl_verify": "`backends[].ca_file`",
    "callbacks success_callback failure_callback": "`server.otlp_endpoint` for traces. /metrics is always on",
    "environment_variables": "${NAME} where a value is needed, and set NAME in the environment",
}
_COUNTERPARTS = _SECTIONS | {name: ours for names, ours in _OURS.items() for name in names.split()}
# Our own names too: outside one of LiteLLM's sections, they are more likely ours in the wrong place.
_SHARED = ("model", "api_key", "fallbacks", "redis_url", "max_output_tokens")
_AUTOMATIC = ("routing_strategy", "allowed_fails", "cooldown_time", "enable_pre_call_checks", "json_logs")


def is_litellms(key: str) -> bool:
    return (key in _COUNTERPARTS or key in _AUTOMATIC) and key not in _SHARED


def advice_for(place: str, key: str, value: object) -> Iterator[tuple[str, str, str]]:
    """A place, a problem and a key: for this key of LiteLLM's, and for each one inside it."""
    if key in _AUTOMATIC:
        advice = "The gateway needs no such setting"
    elif key in _SECTIONS and not _SECTIONS[key]:
        advice = "Its keys have other places here"
    elif ours := _COUNTERPARTS.get(key) or (key in Defaults.__struct_fields__ and f"`models[].defaults.{key}`"):
        advice = f"Use {ours}"
    else:
        advice = "The gateway has nothing like it"
    yield place, f"`{key}` is LiteLLM's. {advice}", key
    if key in _SECTIONS:
        entries = {f"[{at}]": each for at, each in enumerate(value)} if isinstance(value, list) else {"": value}
        for index, entry in entries.items():
            for name, inner in entry.items() if isinstance(entry, dict) else ():
                yield from advice_for(f"{place}.{key}{index}".lstrip("."), str(name), inner)
