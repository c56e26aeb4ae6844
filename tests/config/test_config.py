from datetime import UTC, datetime

import pytest

from gateway.server.config_file import load_config
from gateway.types.errors import SetupError

FILE = """\
server: {port: 9000}
keys:
  - {name: équipe, key: "${TEAM_KEY}", models: [chat], requests_per_minute: "${LIMIT}"}
models:
  - name: chat
    model: org/model
    tokenizer: ./tokenizer
    pins: pins/chat.json
    revision:
    backends:
      - {type: tgi, url: "http://tgi"}
      - {type: tgi, url: "http://other"}
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setenv("TEAM_KEY", "sk-secret")
    monkeypatch.setenv("LIMIT", "60")

    def load(text, encoding="utf-8"):
        (tmp_path / "gateway.yaml").write_bytes(text.encode(encoding))
        return load_config(tmp_path / "gateway.yaml")

    return load


def test_variables_are_filled_in_and_paths_count_from_the_file(load, tmp_path):
    config = load(FILE)
    (model,), (key,) = config.models, config.keys
    assert (key.key, key.requests_per_minute) == ("sk-secret", 60)
    assert (model.model, model.revision) == ("org/model", None)
    assert (model.tokenizer, model.pins) == (str(tmp_path / "tokenizer"), str(tmp_path / "pins/chat.json"))
    assert [name for name, _ in model.named_backends()] == ["tgi", "tgi-2"]


def test_a_list_of_models_that_is_there_and_empty_allows_none(load):
    assert not load(FILE.replace("models: [chat]", "models: ")).keys[0].allows("chat")


@pytest.mark.parametrize(("text", "value"), [("false", False), ("False", False), ("8", 8), ("low", "low"), ("", "")])
def test_a_variable_has_its_type_where_no_schema_gives_one(load, monkeypatch, text, value):
    monkeypatch.setenv("X", text)
    config = load(FILE.replace("revision:", 'defaults: {chat_template_kwargs: {a: "${X}", b: ["${X}", "is ${X}"]}}'))
    assert repr(config.models[0].defaults.chat_template_kwargs) == repr({"a": value, "b": [value, f"is {text}"]})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(load, encoding):
    assert load(FILE.replace("\n", "\r\n"), encoding) == load(FILE)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("tokenizer:", "tokeniser:", "models[0]: unknown key `tokeniser`. Did you mean `tokenizer`?"),
        ('type: tgi, url: "http://other"', "type: vlm", "models[0].backends[1].type: unknown value `vlm`"),
        ("9000", "lots", "server.port: Expected `int`"),
        ("TEAM_KEY", "UNSET_KEY", "keys[0].key: the environment variable UNSET_KEY is not set"),
        ("revision:", "name: again", "line 9: `name` is given twice"),
        ("models: [chat]", "models: [caht]", "there is no model `caht`"),
        ('"http://tgi"', "tgi", "`url` must be an address"),
        ('"http://tgi"', '"http://tgi:port"', "models[0].backends[0]"),
        ("    model: org/model\n", "", "`model` is required"),
        ('"${TEAM_KEY}",', '"sk-secret" oops,', "line 3"),
        ("keys:", "aliases: [{name: chat, to: chat}]\nkeys:", "the model name `chat` is used 2 times"),
        ("keys:", "aliases: [{name: a, to: {caht: 1}}]\nkeys:", "aliases[0].to: there is no model `caht`"),
        ("keys:", "aliases: [{name: a, to: {chat: 0}}]\nkeys:", "aliases[0]: `to` needs a model with a weight"),
        ("keys:", "aliases: [{name: a, to: {chat: .nan}}]\nkeys:", "aliases[0].to"),
        ("keys:", "aliases: [{name: a, to: chat, fallbacks: [a]}]\nkeys:", "An alias cannot lead to an alias"),
        ("revision:", "defaults: {temprature: 1}", "Did you mean `temperature`?"),
        ("revision:", "defaults: {top_p: 2}", "models[0].defaults.top_p: Expected `float` <= 1"),
        ("revision:", "defaults: {chat_template_kwargs: {tools: 1}}", "`tools` is set by the gateway"),
        ('key: "${TEAM_KEY}",', "", "keys[0]: give exactly one of"),
        ("name: équipe,", "name: a, key_file: a.txt,", "keys[0]: give exactly one of"),
        ("key: ", "key_sha256: ", "keys[0].key_sha256: must be 64 hexadecimal digits"),
        ('"http://tgi"', '"http://tgi", ca_file: ca.crt', "`ca_file` needs an https:// url"),
        ("{port: 9000}", "\n  port:\u00a09000", "line 2: YAML reads a no-break space (U+00A0) as text. Delete it"),
        ("model: org", "model:\u202forg", "line 6: YAML reads a narrow no-break space (U+202F)"),
        ("model: org", "model\u00a0: org", "line 6: YAML reads a no-break space"),
        ("    pins:", "\u00a0\u00a0\u00a0\u00a0pins:", "line 8: YAML reads a no-break space"),
        ("- name: chat", "-\u3000name: chat", "line 5: YAML reads a"),
        ("org/model", "org/model\u200b", "line 6: YAML reads a zero width space"),
        ("org/model", "org/model\u00a0# ours", "line 6: YAML reads a no-break space"),
        ('key: "${TEAM_KEY}"', "key: \u201csk-secret\u201d", "line 3: YAML reads a left double quotation mark"),
        ("{port: 9000}", "\n  port:9000", "with a space after the colon"),
        *(
            ("${TEAM_KEY}", text, "keys[0].key: this form of variable is not filled in. Write ${MASTER}")
            for text in ("${MASTER:-}", "${MASTER-KEY}", "$MASTER", "os.environ/MASTER", "%MASTER%", "$(MASTER)")
        ),
        ('"${TEAM_KEY}"', '[a, "sk-$MASTER"]', "keys[0].key[1]: this form"),
        ('"http://tgi"', '"http://tgi", api_key: "{{ MASTER }}"', "api_key: this form"),
        ("org/model", "${MODEL:-org/model}", "Write ${MODEL}"),
        ("models: [chat]", "metrics: true, admin: true", "only reads /metrics"),
        ('"http://tgi"', '"http://tgi/v1/"', "backends[0]: `url` must be the server's root, without /v1"),
        ('tgi, url: "http://tgi"', "vllm, engine_args: {max-model-len: 1024}", "Write `max_model_len`"),
        (FILE, "", "expected a mapping"),
        ("revision:", "defaults: {chat_template_kwargs: &a {a: *a}}", "refers to itself"),
        ("revision:", "defaults: {top_a: 1}", "unknown key `top_a`. Choose from: temperature"),
        ("revision:", "defaults: {response_format: {type: json_schema}}", "`json_schema` goes with"),
        ("keys:", "aliases: [{name: a, to: chat, keys: {jobs: chat}}]\nkeys:", "no key with the name `jobs`"),
        ("keys:", "aliases: [{name: a, to: chat, keys: {équipe: b}}]\nkeys:", "aliases[0].keys: there is no model `b`"),
        ("models: [chat]", "models: [cha*]", "there is no model `cha*`"),
        *(
            ("models: [chat]", f"expires: {text}", "line 3: keys[0].expires: must be a date such as")
            for text in ("2027-02-30", "01/02/2027", "20270331", "30d", "2027-03-31 18:00 CET")
        ),
    ],
)
def test_a_mistake_is_named_with_its_place_and_no_secret(load, old, new, message):
    with pytest.raises(SetupError) as caught:
        load(FILE.replace(old, new))
    assert message in str(caught.value) and "sk-secret" not in str(caught.value)


def test_a_no_break_space_stays_between_words_in_quotes_and_in_comments(load):
    text = FILE.replace("équipe", "la\u00a0une").replace("org/model", '"org/model\u00a0"  #\u00a0ours')
    assert (load(text).keys[0].name, load(text).models[0].model) == ("la\u00a0une", "org/model\u00a0")


def test_a_host_on_the_network_needs_keys_or_consent(load):
    text = "models: [{name: a, model: b, backends: [{type: vllm}]}]\nserver: {host: 0.0.0.0%s}"
    with pytest.raises(SetupError, match="allow_anonymous"):
        load(text % "")
    assert load(text % ", allow_anonymous: true").server.host == "0.0.0.0"
    with pytest.raises(SetupError, match="would load its own vllm engine"):
        load(text % ", allow_anonymous: true, workers: 2")


@pytest.mark.parametrize(
    ("texts", "time"),
    [
        (["2027-03-31", '"2027-03-31"', "2027-3-31", "2027/03/31", "2027-03-31 UTC"], (23, 59, 59)),
        (["2027-03-31 8:30", "2027-03-31T08:30Z", "2027-03-31 08:30:00.000 UTC", "2027-03-31t08:30:00"], (8, 30)),
        (["2027-03-31T10:30:00+02:00", "2027-03-31 03:30 -5", "2027-03-31 14:00+0530"], (8, 30)),
    ],
)
def test_an_expiry_is_read_as_people_write_it(load, texts, time):
    for text in texts:
        key = load(FILE.replace("models: [chat]", f"expires: {text}")).keys[0]
        assert key.expires == datetime(2027, 3, 31, *time, tzinfo=UTC), text


MISTAKEN = """\
server:
  port: lots
  request_timeout: 600
keys:
  - {name: a, key: "${UNSET}", models: [chat, caht]}
  - name: a
    key: sk-secret
    tokens_per_day: 0
models:
  - name: chat
    modle: org/model
    defaults: {top_p: 2, seed: x}
    backends:
      - {type: tgi, api_base: "http://tgi"}
      - {type: tgi, url: "http://tgi/v1"}
      - {url: "http://tgi"}
aliases:
  - {name: b, to: gone}
  - {name: c}
"""


def test_all_mistakes_are_shown_at_once_and_none_that_only_follows_from_another(load):
    with pytest.raises(SetupError) as caught:
        load(MISTAKEN)
    head, *lines = str(caught.value).split("\n  ")
    assert [line.split(": ")[:2] for line in lines] == [
        [f"line {number}", place]
        for number, place in [
            *[(2, "server.port"), (3, "server"), (5, "keys[0].key"), (5, "keys[0].models"), (6, "keys[1].name")],
            *[(8, "keys[1].tokens_per_day"), (11, "models[0]")],
            *[(12, "models[0].defaults.seed"), (12, "models[0].defaults.top_p")],
            *[(14, "models[0].backends[0]"), (15, "models[0].backends[1]"), (16, "models[0].backends[2]")],
            *[(18, "aliases[0].to"), (19, "aliases[1]")],
        ]
    ]
    assert head.endswith(f": {len(lines)} mistakes")
    assert "Use `server.request_timeout_seconds`" in lines[1] and "Use `backends[].url`" in lines[9]
