"""Routing by prefix, with real callers in front of scripted replicas."""

import asyncio
import random
from collections import Counter
from unittest.mock import Mock

import msgspec
import pytest

from sameseed.core.messages import Request
from sameseed.core.settings.configuration import make_settings
from sameseed.deployments.client import affinity, attempts, cluster_backend
from sameseed.frontend.chat.conversation import Conversation
from tests.deployments.clock import Clock
from tests.deployments.scripted import Handle, Replica

SYSTEM = tuple(range(200))


class Cluster:
    """Each request reaches one of the ingresses at random."""

    def __init__(self, replicas=2, **settings):
        self.handle, self.random = Handle([Replica() for _ in range(replicas)]), random.Random(0)
        settings = make_settings(**settings)
        self.ingresses = [
            cluster_backend.ClusterBackend(settings, self.handle, Handle([]))
            for _ in range(settings.ingress_replicas)
        ]

    def words(self, count=30):
        return tuple(self.random.choices(range(1000), k=count))

    async def ask(self, prompt, steps=1, opening=None, **fields):
        """The index of the replica that finished the reply."""
        request = Request(id=str(self.random.random()), prompt=prompt, seed=0, max_tokens=steps, **fields)
        generation = await self.random.choice(self.ingresses).generate(
            [request], request_id="id", stream=True, interval=None, chat_opening=opening
        )
        async for _ in generation:
            pass
        await generation.aclose()
        return next(
            c.replica for c in reversed(self.handle.calls) if c.submission.requests[0].id == request.id
        )

    async def converse(self, start=SYSTEM, is_chat=True):
        """The replica of each turn. As with a `<think>`, no turn repeats the last one's final tokens."""
        history, replicas = start + self.words(), []
        opening = repr(history).encode() if is_chat else None
        for _ in range(5):
            replicas.append(await self.ask(history + self.words(2), self.random.randint(1, 9), opening))
            history += self.words()
        return replicas


@pytest.fixture
def run(monkeypatch):
    monkeypatch.setattr(attempts, "random", random.Random(0))
    monkeypatch.setattr(cluster_backend, "CallerMetrics", Mock)
    return lambda coroutine: Clock().run(coroutine)


async def together(calls):
    return await asyncio.gather(*calls)


@pytest.mark.parametrize(
    ("ingresses", "start", "is_chat"),
    [(1, SYSTEM, True), (1, SYSTEM, False), (3, SYSTEM, True), (3, None, False)],
    ids=["chats", "texts", "chats on three ingresses", "texts without a preamble on three ingresses"],
)
def test_conversations_stay_on_their_replicas_and_are_spread_over_all(run, ingresses, start, is_chat):
    cluster = Cluster(ingress_replicas=ingresses)

    async def user():
        return [await cluster.converse(start or cluster.words(64), is_chat) for _ in range(8)]

    conversations = [each for found in run(together(user() for _ in range(6))) for each in found]
    assert sum(len(set(each)) == 1 for each in conversations) >= 0.95 * len(conversations)
    shares = Counter(each[0] for each in conversations)
    assert min(shares[0], shares[1]) >= len(conversations) / 3


@pytest.mark.parametrize("ingresses", [1, 2])
@pytest.mark.parametrize("question", [0, 30], ids=["one prompt", "one preamble"])
def test_requests_that_share_their_start_end_up_balanced(run, ingresses, question):
    cluster = Cluster(ingress_replicas=ingresses)

    def burst():
        return Counter(run(together(cluster.ask(SYSTEM + cluster.words(question)) for _ in range(20))))

    run(cluster.ask(SYSTEM))  # a warm-up, which every later prompt extends
    assert len(burst()) == 2
    assert max(burst().values()) <= 11


@pytest.mark.parametrize(
    ("busy", "slots", "stays"), [(4, 32, True), (5, 32, False), (1, 2, True), (2, 2, False)]
)
def test_a_conversation_leaves_a_much_busier_replica_for_good(run, busy, slots, stays):
    cluster = Cluster(max_slots=slots)
    first, second, third = (SYSTEM + tuple(range(length)) for length in (10, 20, 30))

    async def scenario():
        home = await cluster.ask(first)
        others = asyncio.gather(*(cluster.ask(first, steps=9) for _ in range(busy)))
        await asyncio.sleep(2)
        under_load = await cluster.ask(second)
        assert await others == [home] * busy
        return under_load == home, {await cluster.ask(third + cluster.words()) for _ in range(8)} == {
            under_load
        }

    assert run(scenario()) == (stays, True)


def test_a_conversation_follows_its_reply_to_the_replica_that_took_over(run):
    cluster = Cluster(replicas=3)
    home = run(cluster.ask(SYSTEM))
    cluster.handle.replicas[home] = Replica(ConnectionResetError(), steps=1)
    heir = run(cluster.ask(SYSTEM * 2, steps=3))
    assert {run(cluster.ask(SYSTEM * 2 + cluster.words())) for _ in range(8)} == {heir} != {home}


@pytest.mark.parametrize(
    ("settings", "prompt", "differing"),
    [
        ({"prefix_cache": False}, SYSTEM, []),
        ({}, SYSTEM[:15], []),
        ({}, SYSTEM, ["cache_salt"]),
        ({}, SYSTEM, ["adapter"]),
    ],
    ids=["no cache", "under a page", "other salts", "other adapters"],
)
def test_where_no_page_can_be_reused_only_the_load_counts(run, settings, prompt, differing):
    cluster = Cluster(**settings)
    run(cluster.ask(prompt))
    calls = [cluster.ask(prompt, **dict.fromkeys(differing, str(index))) for index in range(4)]
    assert sorted(run(together(calls))) == [0, 0, 1, 1]


def test_the_memory_keeps_only_the_most_recently_sent(monkeypatch):
    monkeypatch.setattr(affinity, "MAX_REMEMBERED", 2)
    sent = affinity.SentPrompts(make_settings())
    for name in (1, 2, 1, 3):
        sent.add(name, "a")
    assert [bool(sent.replicas(name)) for name in (1, 2, 3)] == [True, False, True]


def test_a_chats_opening_is_its_messages_up_to_the_users_first():
    def opening(*contents):
        roles = ("system", "user", "assistant", "user")
        messages = [{"role": role, "content": text} for role, text in zip(roles, contents, strict=False)]
        return msgspec.convert({"messages": messages}, Conversation).opening_digest()

    assert opening("a", "b") == opening("a", [{"type": "text", "text": "b"}], "c", "d")
    assert len({opening("a", "b"), opening("a", "c"), opening("c", "b"), opening("a")}) == 4
