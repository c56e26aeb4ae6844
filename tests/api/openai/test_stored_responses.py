import json
from pathlib import Path

import openai
import pytest
import redis
from prometheus_client import Counter

from gateway.access.executor import FairExecutor
from gateway.access.store import LocalStore
from gateway.api.openai.response_storage import ResolvedInput, ResponseStorage
from gateway.config.schema import Config, ResponsesConfig
from gateway.telemetry.record import RequestRecord
from tests.support.openai_spec import conforms
from tests.support.process import Gateway, one_model, stream_events, user
from tests.support.redis_server import redis_server
from tests.support.replies import error_of, tool
from tests.support.scripted import ScriptedEngine

PATH = "/v1/responses"
KEYS = [{"name": name, "key": f"sk-{name}", "admin": True} for name in ("ada", "bob")]
KEYS += [{"name": "slow", "key": "sk-slow", "requests_per_minute": 2}]
WEATHER = {"type": "function", **tool("weather", city={"type": "string"})["function"]}
CALLS = 'Looking.\n<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'


@pytest.fixture(scope="module")
def _pair(tmp_path_factory):
    """With two workers and no Redis."""
    with ScriptedEngine() as engine:
        config = one_model(engine.backend()) | {"keys": KEYS, "responses": {"max_bytes": 150_000}}
        config["server"] = {"workers": 2, "max_body_bytes": 200_000}
        with Gateway(tmp_path_factory.mktemp("stored"), config, key="sk-ada") as gateway:
            gateway.wait_for_event("ready", count=2)
            yield gateway, engine


@pytest.fixture
def keyed(_pair):
    _pair[1].say("Hello.")
    return _pair


def create(gateway, **body):
    response = gateway.post(PATH, **{"input": "Hi"} | body)
    assert response.status_code == 200, response.text
    return stream_events(response)[-1]["response"] if body.get("stream") else response.json()


def reference(item):
    return {"type": "item_reference", "id": item["id"]}


@pytest.mark.parametrize("extra", [{}, {"stream": True}, {"max_output_tokens": 1}])
def test_a_response_is_fetched_as_it_was_sent(gateway, extra):
    response = create(gateway, **extra)
    assert response["store"] is True and gateway.http.get(f"{PATH}/{response['id']}").json() == response


@pytest.mark.parametrize("stream", [False, True])
def test_every_way_to_go_on_gives_the_same_ids(gateway, engine, stream):
    engine.say(CALLS)
    first = create(gateway, input="Weather?", instructions="Not carried over.", tools=[WEATHER], stream=stream)
    result = {"type": "function_call_output", "call_id": first["output"][1]["call_id"], "output": "Rain"}
    engine.say("It rains.")
    second = create(gateway, input=[result], previous_response_id=first["id"], tools=[WEATHER])
    assert second["previous_response_id"] == first["id"]
    engine.requests.clear()

    def whole(form):
        before = [*user("Weather?"), *map(form, first["output"]), result]
        return [*before, *map(form, second["output"]), *user("Thanks")]

    for form in (dict, reference, lambda item: {"id": item["id"]}):
        create(gateway, input=whole(form), tools=[WEATHER])
    gateway.client.responses.delete(first["id"])
    create(gateway, input="Thanks", previous_response_id=second["id"], tools=[WEATHER])
    assert [request["prompt"] for request in engine.requests] == [engine.requests[0]["prompt"]] * 4
    assert CALLS in engine.last_prompt and "carried" not in engine.last_prompt


def test_a_cut_response_can_be_continued_with_no_input(gateway, engine):
    cut = create(gateway, max_output_tokens=1)
    create(gateway, input=None, previous_response_id=cut["id"], continue_final_message=True)
    assert engine.last_prompt.endswith("assistant\nHello")


def test_a_continued_reply_is_one_turn_afterwards(gateway, engine):
    response = create(gateway, max_output_tokens=1)
    for rest, so_far in ((" there", "Hello"), (", you", "Hello there")):
        engine.say(rest)
        response = create(gateway, input=None, previous_response_id=response["id"], continue_final_message=True)
        assert engine.last_prompt.endswith(f"Hi<|im_end|>\n<|im_start|>assistant\n{so_far}")
    create(gateway, input="Thanks", previous_response_id=response["id"])
    assert "Hi<|im_end|>\n<|im_start|>assistant\nHello there, you<|im_end|>\n<|im_start|>user\n" in engine.last_prompt


def test_input_items_come_in_pages(gateway):
    first = create(gateway, input="a")
    again = reference(first["output"][0])
    second = create(gateway, input=[*user("b"), again, *user("c")], previous_response_id=first["id"])
    list_ = gateway.client.responses.input_items.list
    texts = [item.content[0].text for item in list_(second["id"], order="asc", limit=2)]
    assert texts == ["a", "Hello.", "b", "Hello.", "c"]
    assert [item.content[0].text for item in list_(second["id"])] == texts[::-1]
    for name, value in {"limit": "0", "order": "up", "after": "msg_1"}.items():
        assert error_of(gateway.http.get(f"{PATH}/{second['id']}/input_items", params={name: value}))["param"] == name


def test_input_items_follow_openais_specification(gateway):
    items = [*user("a"), {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "r"}]}]
    items += [
        {"role": "assistant", "content": "b"},
        {"type": "custom_tool_call", "call_id": "c", "name": "f", "input": ""},
    ]
    items += [{"type": "custom_tool_call_output", "call_id": "c", "output": "d"}]
    conforms(gateway.http.get(f"{PATH}/{create(gateway, input=items)['id']}/input_items").json(), "ResponseItemList")


def errors_for(gateway, response, key):
    """The status and code of every way to reach a response."""
    http, headers = gateway.http, {"authorization": f"Bearer {key}"}
    bodies = [{"previous_response_id": response["id"], "input": "Hi"}, {"input": [reference(response["output"][0])]}]
    replies = [http.post(PATH, json={"model": "chat"} | body, headers=headers) for body in bodies]
    for method, tail in (("GET", ""), ("GET", "/input_items"), ("DELETE", "")):
        replies.append(http.request(method, f"{PATH}/{response['id']}{tail}", headers=headers))
    return [(reply.status_code, reply.json().get("error") and reply.json()["error"]["code"]) for reply in replies]


NOT_FOUND = [(400, "previous_response_not_found"), (404, "item_not_found"), *[(404, "response_not_found")] * 3]


def test_only_its_own_key_reaches_a_response_and_then_it_is_deleted(keyed):
    gateway, _ = keyed
    response = create(gateway)
    assert errors_for(gateway, response, "sk-bob") == NOT_FOUND
    assert errors_for(gateway, response, "wrong") == [(401, "invalid_api_key")] * 5
    assert errors_for(gateway, response, "sk-ada") == [(200, None)] * 5
    assert errors_for(gateway, response, "sk-ada") == NOT_FOUND


def test_a_response_that_asks_not_to_be_stored_is_not(gateway):
    response = create(gateway, store=False)
    assert response["store"] is False and errors_for(gateway, response, "none") == NOT_FOUND


def test_a_response_and_an_item_do_not_pass_for_each_other(gateway):
    response = create(gateway)
    assert errors_for(gateway, {"id": response["output"][0]["id"], "output": [response]}, "none") == NOT_FOUND


def test_every_worker_sees_a_response(keyed):
    path = f"{PATH}/{create(keyed[0])['id']}"
    assert {keyed[0].http.get(path, headers={"connection": "close"}).status_code for _ in range(40)} == {200}


def test_fetching_counts_against_the_keys_limit(keyed):
    statuses = [keyed[0].http.get(f"{PATH}/a", headers={"authorization": "Bearer sk-slow"}).status_code for _ in "123"]
    assert statuses == [404, 404, 429]


def test_a_response_too_large_to_store_says_so_and_evicts_nothing(keyed):
    gateway, _ = keyed
    small, body = create(gateway), {"input": "Hi", "metadata": {"a": "a" * 160_000}}
    whole, streamed = gateway.post(PATH, **body), gateway.post(PATH, **body, stream=True)
    assert (whole.json()["store"], whole.headers["x-gateway-notice"]) == (False, "response_not_stored")
    assert stream_events(streamed)[-1]["response"]["store"] is False
    assert ": x-gateway-notice: response_not_stored\n\n" in streamed.text
    assert gateway.client.responses.retrieve(small["id"]).output_text == "Hello."


async def test_nothing_is_kept_of_a_response_that_found_room_only_in_part():
    config = Config(models=(), responses=ResponsesConfig(max_bytes=1000))
    store = LocalStore(config.responses, None, Counter("evictions", "", registry=None))
    storage, record = ResponseStorage(store, config, FairExecutor()), RequestRecord(PATH, key="ada")
    await store.put("bob", {"other": b"." * 400})
    response = {"id": f"resp_{record.reply_id}", "output": [{"id": f"msg_{record.reply_id}0", "text": "." * 300}]}
    assert not await storage.save(record, response, ResolvedInput([], [], 0), False)
    assert await store.get("bob", "other", renew=False)
    assert await store.get("ada", response["id"], renew=False) is None
    await store.close()


async def test_a_fallback_stands_in_for_one_turn_of_a_conversation():
    config, previous = Config(models=()), None
    store = LocalStore(config.responses, None, Counter("evictions", "", registry=None))
    storage = ResponseStorage(store, config, FairExecutor())
    turns = [("a", set(), None), ("spare", {"model_fallback"}, "a"), ("b", set(), "a"), ("b", set(), "b")]
    for answering, notices, preferred in turns:
        record = RequestRecord(PATH, served_name=answering, notices=notices)
        input_ = await storage.resolve(record, previous, user("Hi"), 0)
        assert input_.model == preferred
        previous = f"resp_{record.reply_id}"
        assert await storage.save(record, {"id": previous, "output": []}, input_, False)
    await store.close()


def test_references_count_towards_the_size_of_the_request(keyed):
    gateway, engine = keyed
    engine.say(" tide" * 200)
    items = [reference(create(gateway)["output"][0])] * 200
    assert error_of(gateway.post(PATH, input=items), 413)["code"] == "request_too_large"


def test_storage_can_be_turned_off(start_engine, start_gateway):
    gateway = start_gateway(one_model(start_engine().backend()) | {"responses": {"store": False}})
    asked = gateway.post(PATH, input="Hi", store=True)
    assert (asked.json()["store"], asked.headers["x-gateway-notice"]) == (False, "response_not_stored")
    assert errors_for(gateway, create(gateway), "none") == [(400, "unsupported_parameter")] * 2 + NOT_FOUND[2:]


@pytest.mark.full
def test_gateways_share_responses_through_redis_and_outlive_it(start_engine, start_gateway, tmp_path):
    engine = start_engine()
    with redis_server(tmp_path) as url:
        config = one_model(engine.backend()) | {"keys": KEYS, "redis_url": url}
        one, other = (start_gateway(config, key="sk-ada") for _ in range(2))
        response = create(one, stream=True)
        assert errors_for(other, response, "sk-bob") == NOT_FOUND
        assert errors_for(other, response, "sk-ada") == [(200, None)] * 5
        assert errors_for(one, response, "sk-ada") == NOT_FOUND
    assert one.post(PATH, input="Hi").headers["x-gateway-notice"] == "response_not_stored"
    assert errors_for(one, response, "sk-ada") == [(503, "storage_unavailable")] * 5


@pytest.mark.full
def test_what_each_version_stored_still_opens(start_engine, start_gateway, tmp_path, cleanup):
    """Each file has the Redis keys of one response, as a release wrote them. Add files, and never change one."""
    engine, url = start_engine(), cleanup.enter_context(redis_server(tmp_path))
    gateway = start_gateway(one_model(engine.backend()) | {"keys": KEYS, "redis_url": url}, key="sk-ada")
    client, examples = cleanup.enter_context(redis.from_url(url)), sorted(Path(__file__).parent.glob("stored/*.json"))
    assert examples
    for path in examples:
        entries = json.loads(path.read_bytes())
        client.mset({key: json.dumps(entry) for key, entry in entries.items()})
        ((key, response),) = ((key, entry["response"]) for key, entry in entries.items() if "response" in entry)
        assert gateway.http.get(f"{PATH}/{response['id']}").json() == response
        assert gateway.client.responses.input_items.list(response["id"]).data[0].content[0].text == "Weather?"
        result = {"type": "function_call_output", "call_id": response["output"][-1]["call_id"], "output": "Rain"}
        create(gateway, input=[result], previous_response_id=response["id"], tools=[WEATHER])
        assert f"Weather?<|im_end|>\n<|im_start|>assistant\n{CALLS}<|im_end|>" in engine.last_prompt
        create(gateway, input=[*user("Weather?"), *map(reference, response["output"]), result], tools=[WEATHER])
        assert engine.requests[-1]["prompt"] == engine.requests[-2]["prompt"]

    client.set(key, json.dumps(entries[key] | {"version": 999}))
    with pytest.raises(openai.InternalServerError, match="this release cannot read"):
        gateway.client.responses.retrieve(response["id"])
