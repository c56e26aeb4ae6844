"""A vector that the model cannot have made is its replica's failure."""

import pytest

from tests.support.folders import write
from tests.support.process import Gateway, one_model, wait_until
from tests.support.retrieval import MINILM, copy_model
from tests.support.scripted_pooler import SIZE, Faults, ScriptedPooler


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    raw = copy_model(tmp_path_factory.mktemp("raw"), MINILM)
    write(raw, "modules.json", [{"type": "Transformer", "path": ""}, {"type": "Pooling", "path": "1_Pooling"}])
    unit = copy_model(tmp_path_factory.mktemp("unit"), MINILM)
    settings = {"unit": {"model": str(unit)}, "raw": {"model": str(raw)}}
    settings["accepted"] = settings["unit"] | {"accept": ["normalization"]}
    with ScriptedPooler() as faulty, ScriptedPooler() as sound:
        backends = faulty.backend(name="faulty"), sound.backend(name="sound", tier=1)
        models = [one_model(*backends, name=name, **each)["models"][0] for name, each in settings.items()]
        with Gateway(tmp_path_factory.mktemp("vectors"), {"models": models}) as gateway:
            gateway.faulty = faulty
            yield gateway


def last_times(factor):
    return lambda vectors: [*vectors[:-1], [factor * number for number in vectors[-1]]]


@pytest.mark.parametrize(
    ("model", "edit", "answers"),
    [
        ("unit", last_times(0), "sound"),
        ("unit", last_times(19.6), "sound"),
        ("unit", last_times(0.5), "sound"),
        ("unit", last_times(1.004), "faulty"),  # as bfloat16 rounds
        ("raw", last_times(0), "sound"),
        ("raw", lambda vectors: [[SIZE**-0.5] * SIZE for _ in vectors], "sound"),
        ("raw", last_times(19.6), "faulty"),
        ("accepted", last_times(0), "sound"),
        ("accepted", last_times(19.6), "faulty"),
    ],
)
def test_another_replica_answers_for_a_vector_of_the_wrong_length(site, model, edit, answers):
    wait_until(lambda: all(each["state"] == "ready" and not each["suspect"] for each in site.replicas()))
    site.faulty.faults = Faults(edit=edit)
    reply = site.post("/v1/embeddings", model=model, input=["Hi", "Ho"])
    assert (reply.status_code, reply.headers["x-gateway-backend"]) == (200, answers)
