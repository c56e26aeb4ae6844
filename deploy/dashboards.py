"""What each dashboard shows. `make deploy-files` writes them into the chart."""

from deploy.grafana import Json, dashboard, distribution, graph, number, numbers

BACKEND = "model, backend"
BACKEND_LEGEND = "{{model}} / {{backend}}"
LENGTH = 'finish_reason="length"'
UNREQUESTED = 'cause!~"request_limit|loop|stop_.*"'


def series(metric: str, where: str = "") -> str:
    return f'gateway_{metric}{{job=~"$job", model=~"$model"{where and ", " + where}}}'


def total(expression: str, by: str = "") -> str:
    return f"sum by ({by}) ({expression})" if by else f"sum({expression})"


def rate(metric: str, where: str = "", by: str = "") -> str:
    return total(f"rate({series(metric, where)}[$__rate_interval])", by)


def count(metric: str, where: str = "", by: str = "") -> str:
    """Over the dashboard's whole time range."""
    return total(f"increase({series(metric, where)}[$__range])", by)


def share(part: str, whole: str) -> str:
    return f"{part} / ({whole} > 0)"


def quantile(which: float, metric: str, by: str = "") -> str:
    return f"histogram_quantile({which}, {rate(f'{metric}_bucket', by=f'le, {by}' if by else 'le')})"


def quantiles(metric: str, by: str = BACKEND) -> dict[str, str]:
    legend = " / ".join("{{" + label + "}}" for label in by.split(", "))
    return {f"p{percent} {legend}": quantile(percent / 100, metric, by) for percent in (50, 95)}


def replicas(where: str = "") -> str:
    """Every gateway pod reports the same remote replicas, so a sum would count them several times."""
    return f"max by (job, {BACKEND}, state) ({series('replicas', where)})"


def overview() -> Json:
    requests, tokens = "requests_total", "tokens_total"
    failing = share(rate(requests, 'status=~"5.."'), rate(requests))
    cached = share(rate(tokens, 'kind="cached"', BACKEND), rate(tokens, 'kind="prompt"', BACKEND))
    headline = [
        number("Requests", "Of every status.", "reqps", rate(requests)),
        number("Errors", "Share of requests that end in 5xx.", "percentunit", failing, red_from=0.05),
        number("First token, p95", "Includes time in the queue.", "s", quantile(0.95, "time_to_first_token_seconds")),
        number("Tokens a second", "Written by the models.", "short", rate(tokens, 'kind="completion"')),
        number("Queued", "Generations waiting for a replica.", "short", total(series("queued_requests")), red_from=1),
        number(
            "Replicas out",
            "Down or quarantined.",
            "short",
            total(replicas('state=~"down|quarantined"')),
            red_from=1,
        ),
    ]
    traffic = [
        graph(
            "Traffic",
            "The backend `none` stands for requests refused before one was chosen.",
            "reqps",
            {BACKEND_LEGEND: rate(requests, by=BACKEND)},
            stacked=True,
        ),
        graph(
            "Errors and refusals",
            "A stream that fails midway counts under its error. 499 is a client that left.",
            "reqps",
            {"{{status}} {{backend}}": rate(requests, 'status!="200"', "status, backend") + " > 0"},
            stacked=True,
        ),
        graph(
            "Tokens a second",
            "Cached tokens are part of the prompt tokens.",
            "short",
            {"{{model}} {{kind}}": rate(tokens, by="model, kind")},
        ),
    ]
    latency = [
        graph(
            "Time to first token",
            "From the request's arrival. Replies that a backend sends whole are left out.",
            "s",
            quantiles("time_to_first_token_seconds"),
        ),
        graph("Time per output token", "Each reply's mean.", "s", quantiles("time_per_output_token_seconds")),
        graph("Request duration", "From arrival to the last byte.", "s", quantiles("request_duration_seconds")),
    ]
    waiting = [
        graph("Time in the queue", "Each request's longest wait for a slot.", "s", quantiles("queue_seconds", "model")),
        graph("Prompt length", "In tokens.", "short", quantiles("prompt_tokens", "model")),
        graph(
            "Refusals, by reason",
            "`overloaded` is a full fleet: add replicas. Each other reason is a limit that one key has reached.",
            "reqps",
            {"{{model}} {{reason}}": rate("refusals_total", by="model, reason") + " > 0"},
            stacked=True,
        ),
    ]
    load = [
        graph(
            "Queue and running generations",
            "Summed over gateway processes.",
            "short",
            {
                "{{model}} queued": total(series("queued_requests"), "model"),
                "{{model}} running": total(series("in_flight_requests"), "model"),
            },
        ),
        graph(
            "Capacity in use",
            "At 100% a backend's requests go to the next tier, then to the queue.",
            "percentunit",
            {
                BACKEND_LEGEND: share(
                    total(series("in_flight_requests"), BACKEND), total(series("capacity_requests"), BACKEND)
                )
            },
        ),
        graph(
            "Cache hits",
            "Share of prompt tokens that the engine reports as cached.",
            "percentunit",
            {BACKEND_LEGEND: cached},
        ),
    ]
    health = [
        graph(
            "Replica health",
            "Replicas in each state: the most that any one gateway pod sees.",
            "short",
            {BACKEND_LEGEND + " {{state}}": replicas() + " > 0"},
            stacked=True,
        ),
        graph(
            "Failovers",
            "By the backend that failed. A retry starts again; a resume continues a stream.",
            "ops",
            {BACKEND_LEGEND + " {{kind}}": rate("failovers_total", by=f"{BACKEND}, kind")},
        ),
        graph(
            "Fallbacks",
            "Requests that an alias passed on, by the model that took them over.",
            "reqps",
            {"{{alias}} to {{model}}: {{reason}}": rate("fallbacks_total", by="alias, model, reason")},
        ),
    ]
    return dashboard(
        "overview", "overview", [headline, traffic, latency, waiting, load, health, _weights(), _retrieval(), _keys()]
    )


def _retrieval() -> list[Json]:
    inputs = rate("inputs_total", by="model")
    return [
        graph("Inputs embedded or scored", "Each text or document counts once.", "ops", {"{{model}}": inputs}),
        graph(
            "Inputs cut",
            "Share of inputs of which the model read only the start. Have clients split their texts.",
            "percentunit",
            {"{{model}}": share(rate("input_truncations_total", by="model"), inputs)},
        ),
    ]


def _keys() -> list[Json]:
    requests, tokens = "key_requests_total", "key_tokens_total"
    return [
        graph(
            "Requests, by key", "The ten busiest keys.", "reqps", {"{{key}}": f"topk(10, {rate(requests, by='key')})"}
        ),
        graph(
            "Errors and refusals, by key",
            "The ten most frequent. 429 is the key's own limit, or a full queue.",
            "reqps",
            {"{{key}} {{status}}": "topk(10, " + rate(requests, 'status!="200"', "key, status") + " > 0)"},
        ),
        graph(
            "Billed tokens a second, by key",
            "The ten largest, of prompts and of completions.",
            "short",
            {
                "{{key}} " + kind: "topk(10, " + rate(tokens, f'kind="{kind}"', "key") + ")"
                for kind in ("prompt", "completion")
            },
        ),
    ]


def _weights() -> list[Json]:
    return [
        graph(
            "Difference between replicas",
            "In nats a token. The same weights give under 0.1. For a declared quantization, this is what it costs.",
            "short",
            {BACKEND_LEGEND: f"max by ({BACKEND}) ({series('replica_divergence')})"},
        ),
        graph(
            "Wrong weights",
            "Replicas that do not pass `agreement`, and the most adapters that one replica lacks.",
            "short",
            {
                BACKEND_LEGEND + " disagreeing": f"max by ({BACKEND}) ({series('disagreeing_replicas')})",
                BACKEND_LEGEND + " adapters missing": f"max by ({BACKEND}) ({series('missing_adapters')})",
            },
        ),
    ]


def what_to_change() -> list[Json]:
    """Each title ends in its remedy. docs/truncation.md has the runbook."""

    def diagnosed(diagnosis: str) -> str:
        return count("truncation_diagnoses_total", f'diagnosis="{diagnosis}"', "model")

    def panel(title: str, remedy: str, counts: dict[str, str], red_from: float = 0.05) -> Json:
        queries = {legend: share(part, count("finish_reasons_total", by="model")) for legend, part in counts.items()}
        about = f"{remedy} Share of each model's replies over the time range. No cut counts in two of these panels."
        return numbers(title, about, "percentunit", queries, red_from=red_from)

    return [
        panel(
            "Limits are too low: raise them",
            "Sound replies were cut. Have clients raise `max_tokens` or leave it out; the request log names their "
            "keys. For a configured limit, raise the one that `truncation.setting` names there.",
            {
                "{{model}}, clients' max_tokens": diagnosed("request_limit"),
                "{{model}}, configured limit": diagnosed("configured_limit"),
            },
        ),
        panel(
            "Context is too small: raise it, or trim",
            "Prompts leave too little room. Serve a longer context, or have clients set `trim_history`.",
            {"{{model}}": diagnosed("context_window")},
        ),
        panel(
            "It loops: set stop_loops",
            "Do not raise a limit: the loop would only run longer. Set `stop_loops` on the model to free the engine, "
            "and sample as the model's makers advise. Loops that were stopped count here too.",
            {"{{model}}": count("loops_total", by="model")},
            red_from=0.02,
        ),
        panel(
            "Reasoning eats the budget: set max_reasoning_tokens",
            "The model was still thinking at the limit, and gave no answer. Set `max_reasoning_tokens` in the "
            "model's `defaults`, well below the limit, so that the rest is left for the answer.",
            {"{{model}}": diagnosed("reasoning")},
        ),
        panel(
            "Requests cut their own JSON: drop the stop, or widen the bound",
            "These replies end in `stop`. A stop ended one inside JSON or a call, or a value ends exactly at its "
            "schema's bound. The request log names such values in `fields_at_bound`.",
            {
                "{{model}}, a stop": count("truncation_diagnoses_total", 'diagnosis=~"stop_.*"', "model"),
                "{{model}}, a schema's bound": count("notices_total", 'notice="schema_bound_reached"', "model"),
            },
            red_from=0.01,
        ),
        numbers(
            "Keys that are hit",
            "Requests with a cut reply or a value at its bound, over the time range. The five keys with the most.",
            "short",
            {"{{key}}": f"topk(5, {count('key_truncations_total', by='key')} > 0)"},
        ),
    ]


def truncation() -> Json:
    finishes, cuts, mismatches = "finish_reasons_total", "truncations_total", "token_mismatches_total"

    def headline_share(title: str, about: str, where: str, red_from: float | None = None) -> Json:
        expression = share(count(cuts, where), count(finishes))
        return number(title, f"{about} Over the time range.", "percentunit", expression, red_from=red_from)

    def length_by(labels: str) -> str:
        return share(rate(finishes, LENGTH, labels), rate(finishes, by=labels))

    def cuts_by(label: str) -> dict[str, str]:
        return {"{{" + label + "}}": f"{rate(cuts, by=label)} / on () group_left () ({rate(finishes)} > 0)"}

    verified = f"min by (job, {BACKEND}) ({series('tokenizer_verified')})"
    headline = [
        headline_share("Truncated", "Share of replies that have a `truncation`.", ""),
        headline_share("Not asked for", "Cut by a limit that the caller did not set.", UNREQUESTED, 0.05),
        headline_share("JSON or tool call cut", "Replies that cannot be parsed.", 'cut=~"json|tool_call"', 0.01),
        number(
            "Unverified backends",
            "Not verified yet, or with a replica in quarantine.",
            "short",
            total(f"1 - {verified}"),
            red_from=1,
        ),
    ]
    where = [
        graph(
            "Truncated, by model",
            "Share of replies that end in `length`.",
            "percentunit",
            {"{{model}}": length_by("model")},
        ),
        graph(
            "Truncated, by backend",
            "Share of that backend's replies.",
            "percentunit",
            {BACKEND_LEGEND: length_by(BACKEND)},
        ),
    ]
    why = [
        graph(
            "Truncated, by cause",
            "Whose limit it was, as a share of all replies.",
            "percentunit",
            cuts_by("cause"),
            stacked=True,
        ),
        graph("Truncated, by what was cut", "As a share of all replies.", "percentunit", cuts_by("cut"), stacked=True),
    ]
    lengths = [
        graph("Output length", "Tokens in a reply.", "short", quantiles("output_tokens")),
        distribution(
            "Output length against its limit",
            "Replies by the share of their limit that they used. Those near 1 were cut, or nearly so.",
            count("output_budget_used_ratio_bucket", 'le!="+Inf"', "le"),
        ),
    ]
    tokenization = [
        graph(
            "Verified",
            "1 while the tokenizer is verified and no replica is in quarantine.",
            "bool_yes_no",
            {BACKEND_LEGEND: verified},
        ),
        graph(
            "Replicas in quarantine",
            "/admin/status names the failed check.",
            "short",
            {BACKEND_LEGEND: replicas('state="quarantined"')},
        ),
        graph(
            "Token mismatches",
            "Prompts that a backend counted differently from the gateway.",
            "ops",
            {BACKEND_LEGEND: rate(mismatches, by=BACKEND)},
        ),
    ]
    turns = "history_turns_total"
    exact = [
        graph(
            "Exact turns",
            "Share of the replies in histories that reached the model in the ids that it wrote.",
            "percentunit",
            {"{{model}}": share(rate(turns, 'result="exact"', "model"), rate(turns, by="model"))},
        ),
        graph(
            "Turns written anew, by reason",
            "The template rendered these. docs/turns.md explains each reason.",
            "ops",
            {"{{model}}: {{result}}": rate(turns, 'result!="exact"', "model, result") + " > 0"},
            stacked=True,
        ),
    ]
    invalid = [
        graph(
            "Invalid tool calls",
            "Whole calls that cannot be run. If one backend has more than the others, check how it was deployed.",
            "ops",
            {BACKEND_LEGEND + " {{kind}}": rate("invalid_calls_total", by=f"{BACKEND}, kind") + " > 0"},
            stacked=True,
        ),
        graph(
            "Replies that break their grammar",
            "Requests with the notice `schema_broken`. The request log names the backend.",
            "reqps",
            {"{{model}}": rate("notices_total", 'notice="schema_broken"', "model")},
        ),
    ]
    rows = [what_to_change(), headline, where, why, invalid, lengths, tokenization, exact]
    return dashboard("truncation", "truncation and tokenization", rows)
