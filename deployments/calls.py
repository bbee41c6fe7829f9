"""The messages between a caller (an ingress, or a batch job's driver) and the replicas that it calls.

A call to an engine replica carries one `Submission`. It streams back one `Refusal`, or `OutputBatches` until
every request has finished. Any `None` before those is a heartbeat, sent while the requests are prepared.
`HELD` is one too, sent while a pause or new weights keep them waiting.
"""

import hashlib
from collections import UserList
from typing import Any, Final, Literal

from msgspec import Struct

from sameseed.core.checkpoint import open_checkpoint
from sameseed.core.fingerprint import fingerprint
from sameseed.core.messages import Failure, Output, PackedBias, Request
from sameseed.core.settings import Scope, Settings
from sameseed.core.settings.catalog import CATALOG, names_in
from sameseed.frontend.admin.state import StoredAdapter, Weights
from sameseed.protocol import messages as released
from sameseed.workers.scheduling.defaults import default_slots

HEARTBEATS_PER_STALL_TIMEOUT = 4
HELD: Final = "held"


class Submission(Struct, frozen=True, kw_only=True):
    """The engine requests of one HTTP request. A replica admits all of them or none."""

    requests: list[Request]
    stream: bool = False
    interval: int | None = None  # the client's `stream_interval`
    edition: bytes | None = None  # the caller's `planning_digest`, which the replica's must equal
    fingerprint: str | None = None  # when resuming, that of the replica which began the replies
    skip_queue_limit: bool = False  # for resumed requests and readiness probes


class OutputBatches(Struct, frozen=True):
    """New outputs of admitted requests. Each batch becomes one chunk. An empty list is a heartbeat."""

    fingerprint: str
    batches: list[list[Output]]

    def with_ages(self, start: float | None, first_output: float) -> "OutputBatches":
        """Add the seconds since the call got a slot and since its first output. Clocks differ among nodes."""
        batches: Any = UserList(self.batches)  # release 0.1.0 would fail on a new field, but ignores this
        batches.ages = start, first_output
        return OutputBatches(self.fingerprint, batches)

    @property
    def ages(self) -> tuple[float | None, float] | None:
        return getattr(self.batches, "ages", None)


class Refusal(Struct, frozen=True):
    """The replica did not admit the requests. Another might, but not after a `Failure` or in a pause."""

    # "other edition" is another `planning_digest`: the replica has another model, template or watermark.
    reason: Literal["full", "other edition", "other fingerprint", "paused"] | Failure


class Report(Struct, frozen=True):
    """An engine replica's answer to an `Order`."""

    dtype: str
    open_requests: int
    held_by_update: int  # the requests that waited for its latest weights
    problem: str | None  # with the adapter or weights that it was to check


EngineMessage = OutputBatches | Refusal | Literal["held"] | None
# From the admin routes. An adapter or weights are to be checked, and "settle" is to adopt the latest state.
Order = StoredAdapter | Weights | Literal["settle", "settle pause", "settle weights", "clear cache", "report"]
BiasAnswer = PackedBias | Failure | None  # from `BiasCache`; None is a list with no effect

# In a rolling update, replicas of two releases call each other, and pickle finds a class by its module and
# name. So messages are pickled under the names of release 0.1.0, and their fields cannot be renamed either.
for _name in released.__all__:
    getattr(released, _name).__module__ = released.__name__
News = OutputBatches
News.__qualname__ = "News"


def slots_of(settings: Settings) -> int:
    """The number of slots in each engine, worked out without loading one.

    Large recurrent states may lower an engine's default. Only the autoscaler needs the exact number, so an
    autoscaled engine refuses to lower it.
    """
    usual = default_slots(settings.device)
    return settings.max_slots or min(usual, settings.step_tokens or usual)


def keeps_state(settings: Settings) -> bool:
    return bool(settings.adapters or settings.admin_routes)


def planning_digest(settings: Settings, launch: str = "") -> bytes:
    """A hash of the settings from which callers build requests. It keeps old and new apart in an update."""
    names = sorted(names_in(Scope.PLANNING), key=lambda name: name == "max_model_len")  # last, as in 0.1.0
    for newer in ("request_defaults", "logprobs_mode"):  # 0.1.0 lacks them, and must get the same digest
        if getattr(settings, newer) == CATALOG[newer].default:
            names.remove(newer)
    values = [getattr(settings, name) for name in names]
    if settings.expect_fingerprint:
        # Only engines check the fingerprint. So a caller whose own files or libraries would change it, such
        # as an edited template, must not match the engines that passed.
        checkpoint = open_checkpoint(settings.model, settings.revision)
        values.append(fingerprint(settings, checkpoint, device="", kernels="", dtype="", spec=None))
    if keeps_state(settings):  # another launch has other adapters and weights, even under equal settings
        values.append(launch)
    return hashlib.sha256(repr(values).encode()).digest()[:16]
