import os
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from gateway.routing.balancer import Balancer
from gateway.routing.prefixes import Affinity, PrefixTree
from gateway.types.conversation import Conversation
from gateway.types.image import Image, ImagePart, ImageProfile
from tests.support.needs import ROOT

LONG_PROMPT = "Answer from this manual only. " * 50


@dataclass(eq=False)
class Replica:
    identity: bytes
    capacity: int = 256
    in_flight: int = 0
    outside_load: float = 0
    average_load: float = 0

    def __post_init__(self):
        self.weight = self.capacity


def fleet(size=8, in_flight=0):
    return [Replica(f"http://replica-{number}".encode(), in_flight=in_flight) for number in range(size)]


def chat(number, turn=1, system="Be brief.", greeting=None, tools=None):
    messages = [{"role": "system", "content": system}]
    messages += [{"role": "assistant", "content": greeting}] if greeting else []
    messages += [{"role": "user", "content": f"Question {number}"}]
    for later in range(1, turn):
        messages += [{"role": "assistant", "content": f"Answer {later}"}, {"role": "user", "content": f"And {later}?"}]
    return Affinity.of_chat(Conversation(messages, tools))


def homes(replicas, turn=1, count=800, **options):
    """Where a new process sends each conversation while the fleet is idle."""
    balancer = Balancer()
    return [balancer.choose(chat(number, turn, **options), replicas).identity for number in range(count)]


def fill(replicas, affinities):
    balancer = Balancer()
    for affinity in affinities:
        balancer.choose(affinity, replicas).in_flight += 1
    return [replica.in_flight for replica in replicas]


@pytest.mark.parametrize("greeting", [None, "Hello! How can I help?"])
def test_new_conversations_spread(greeting):
    counts = Counter(homes(fleet(), greeting=greeting))
    assert len(counts) == 8
    assert max(counts.values()) <= 125


def test_a_process_that_never_saw_a_conversation_finds_its_replica():
    assert homes(fleet(), turn=1) == homes(fleet()[::-1], turn=5)


def test_processes_agree_whatever_their_hash_seed():
    code = "from tests.routing.test_balancer import *; print(homes(fleet(), count=50))"
    env = os.environ | {"PYTHONHASHSEED": "7"}
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, env=env, text=True)
    assert printed.strip() == str(homes(fleet(), count=50))


def test_a_conversation_stays_through_a_swing_of_load_and_leaves_a_swamped_replica_for_good():
    balancer, replicas = Balancer(), fleet(in_flight=8)
    home = balancer.choose(chat(1), replicas)
    home.in_flight = 16
    assert balancer.choose(chat(1, turn=2), replicas) is home
    home.in_flight = 40
    refuge = balancer.choose(chat(1, turn=3), replicas)
    assert refuge is not home
    home.in_flight = 0
    assert balancer.choose(chat(1, turn=4), replicas) is refuge


@pytest.mark.parametrize("system", ["Be brief.", LONG_PROMPT])
def test_a_conversation_that_began_away_from_home_stays_where_its_history_is(system):
    balancer, replicas = Balancer(), fleet()
    home = Balancer().choose(chat(1, system=system), replicas)
    home.in_flight = 8
    away = balancer.choose(chat(1, system=system), replicas)
    assert away is not home
    home.in_flight, away.in_flight = 0, 2
    assert balancer.choose(chat(1, turn=2, system=system), replicas) is away


@pytest.mark.parametrize("prefix", [{"system": LONG_PROMPT}, {"tools": [{"description": LONG_PROMPT}]}])
@pytest.mark.parametrize(("every", "expected"), [(40, 1), (5, 3), (1, 8)])
def test_a_shared_prefix_gets_replicas_by_its_part_of_the_traffic(prefix, every, expected):
    balancer, replicas = Balancer(), fleet()
    placed = [balancer.choose(chat(n, **({} if n % every else prefix)), replicas) for n in range(1200)]
    assert len(set(placed[400::every])) == expected


def test_a_rare_prefix_whose_replica_is_busy_overflows_to_one_other():
    balancer, replicas = Balancer(), fleet(in_flight=8)
    placed = []
    for number in range(1200):
        chosen = balancer.choose(chat(number, **({} if number % 40 else {"system": LONG_PROMPT})), replicas)
        placed.append(chosen)
        if number == 400:
            chosen.in_flight, replicas[replicas.index(chosen) - 1].in_flight = 30, 7
        if number == 600:
            replicas[replicas.index(placed[400]) - 2].in_flight = 5  # now the least loaded, but without the prefix
    assert set(placed[440::40]) == {replicas[replicas.index(placed[400]) - 1]}


def test_different_long_prefixes_have_different_homes():
    assert len({homes(fleet(), count=1, system=f"{number}{LONG_PROMPT}")[0] for number in range(100)}) == 8


def talk(number, turn):
    """As ids. All begin with the same 500, and a turn rewrites the end of the one before it."""
    return Affinity.of_ids([*range(500), *[1000 + number] * (200 + 30 * turn), turn])


def test_separate_processes_rank_past_a_prefix_that_all_prompts_share():
    first, second, replicas = Balancer(), Balancer(), fleet()
    for number in range(10):  # each learns the prefix from requests of its own
        first.choose(talk(2000 + number, 1), replicas)
        second.choose(talk(3000 + number, 1), replicas)
    placed = [first.choose(talk(number, 1), replicas).identity for number in range(800)]
    assert len(set(placed)) == 8 and max(Counter(placed).values()) <= 125
    assert [second.choose(talk(number, 2), replicas).identity for number in range(800)] == placed


@pytest.mark.parametrize("affinity", [lambda turn: talk(1, turn), lambda turn: chat(1, turn, LONG_PROMPT)])
def test_a_conversation_that_is_all_the_traffic_is_not_taken_for_a_shared_prefix(affinity):
    balancer, replicas = Balancer(), fleet()
    assert len({balancer.choose(affinity(turn), replicas) for turn in range(1, 100)}) == 1


def test_namespaces_share_nothing():
    replicas = fleet()
    assert len({Balancer().choose(Affinity.of_ids([1, 2, 3], str(name)), replicas) for name in range(100)}) == 8


def test_load_from_other_gateways_counts():
    replicas = fleet(2)
    replicas[0].outside_load = 36
    assert fill(replicas, [chat("that everybody asks")] * 50) == [13, 37]


def test_new_conversations_leave_a_replica_that_stays_above_the_others():
    balancer, replicas = Balancer(), fleet(in_flight=8)
    replicas[0].in_flight = 12  # which could be chance, if it did not last
    placed = [balancer.choose(chat(number), replicas) for number in range(1000)]
    assert replicas[0] in placed[:40] and replicas[0] not in placed[500:]


@pytest.mark.parametrize(
    "affinity",
    [lambda number: chat("that everybody asks"), lambda number: Affinity.of_ids([*range(500), number])],
    ids=["first message", "ids"],
)
def test_prompts_with_next_to_nothing_of_their_own_load_all_replicas_evenly(affinity):
    assert fill(fleet(), map(affinity, range(80))) == [10] * 8


@pytest.mark.parametrize("system", ["Be brief.", LONG_PROMPT])
def test_a_burst_of_new_conversations_keeps_within_the_bound(system):
    for start in range(0, 3200, 64):
        assert max(fill(fleet(), (chat(number, system=system) for number in range(start, start + 64)))) <= 1.5 * 8 + 4


def test_load_follows_capacity():
    replicas = [Replica(b"large", 96), Replica(b"small", 32)]
    assert fill(replicas, [chat("that everybody asks")] * 40) == [30, 10]
    assert 560 < homes([Replica(b"large", 96), Replica(b"small", 32)]).count(b"large") < 640


def test_when_a_replica_leaves_only_its_conversations_move_and_they_spread():
    gone, *others = replicas = fleet()
    before, after = homes(replicas), homes(others, turn=2)
    assert all(old == new for old, new in zip(before, after, strict=True) if old != gone.identity)
    assert len({new for old, new in zip(before, after, strict=True) if old == gone.identity}) == 7


def test_processes_agree_on_where_the_conversations_of_a_lost_replica_go():
    balancer, replicas = Balancer(), fleet()
    for number in range(800):
        balancer.choose(chat(number), replicas)
    moved = [balancer.choose(chat(number, turn=2), replicas[1:]).identity for number in range(800)]
    assert moved == homes(replicas[1:], turn=2)


def test_a_new_replica_takes_no_conversation_from_where_it_is_cached():
    balancer, replicas = Balancer(), fleet(9)
    before = [balancer.choose(chat(number), replicas[:8]) for number in range(200)]
    assert [balancer.choose(chat(number, turn=2), replicas) for number in range(200)] == before


@given(
    st.lists(st.tuples(st.integers(1, 6), st.integers(0, 8)), min_size=1, max_size=6),
    st.integers(1, 2),
    st.sampled_from(["", LONG_PROMPT]),
)
def test_the_choice_has_a_free_slot_even_where_a_capacity_shrank_below_its_load(loads, turn, system):
    replicas = [Replica(bytes([number]), *load) for number, load in enumerate(loads)]
    assume(any(replica.in_flight < replica.capacity for replica in replicas))
    chosen = Balancer().choose(chat(1, turn, system), replicas)
    assert chosen.in_flight < chosen.capacity


def test_a_chat_with_no_user_message_has_an_affinity():
    first, second = (Affinity.of_chat(Conversation([{"role": "system", "content": text}])) for text in "ab")
    assert first.prefixes != second.prefixes


def test_a_path_that_is_learned_again_is_remembered_whole(monkeypatch):
    monkeypatch.setattr("gateway.routing.prefixes._REMEMBERED", 4)
    tree, long = PrefixTree(), Affinity((b"a", b"b", b"c"), 3)
    for affinity in (long, Affinity((b"x",), 1), Affinity((b"y",), 1), long):
        tree.add(affinity, tree.path(affinity), b"replica")
    assert len(tree.path(long)) == 3


def about_picture(picture, question, *, before="", tokens=1000):
    """Its URL differs each time, as a signed one does."""
    image = Image(b"picture %d" % picture, "image/png", (512, 512), 7, {ImageProfile(0, 1, 2): tokens})
    part = ImagePart(len(before), "", "messages[0]", f"digest of URL {question}", image=image)
    text = f"{before}Question {question}"
    return Affinity.of_chat(Conversation([{"role": "user", "content": text, "images": [part]}]))


@pytest.mark.parametrize("before", ["", "Look: "])
def test_chats_about_one_picture_go_to_one_replica(before):
    balancer, replicas, used = Balancer(), fleet(3), [set() for _ in range(12)]
    for question in range(6):
        for picture in range(12):
            used[picture].add(balancer.choose(about_picture(picture, question, before=before), replicas).identity)
    assert all(len(each) == 1 for each in used)
    assert len(set().union(*used)) == 3


def test_a_picture_counts_in_its_place_and_by_its_tokens():
    first, second = (about_picture(picture, 0, before=LONG_PROMPT) for picture in (1, 2))
    assert first.prefixes[0] == second.prefixes[0] and first.prefixes[-1] != second.prefixes[-1]
    assert about_picture(1, 0, tokens=1100).size - about_picture(1, 0).size == Affinity.of_ids([7] * 100).size
