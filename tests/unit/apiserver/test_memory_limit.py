"""The default budgets fit the memory limit in the manifests."""

import inspect
from types import SimpleNamespace

from tests.support.memory_costs import BYTES, shipped_limit
from tests.support.model_ring import balanced
from vnodeslice._api.kinds import MAX_SLICES, Member, Ring, VirtualNodeSlice
from vnodeslice_server.endpoints.watch_budget import WATCHES_PER_MEMBER
from vnodeslice_server.filters.request_bodies import MAX_SERVER_BYTES
from vnodeslice_server.registry.object_budgets import INCLUDED_BYTES
from vnodeslice_server.reporting.ring_metrics import MAX_RINGS
from vnodeslice_server.serving.command import serve
from vnodeslice_server.serving.server import STRATEGIES
from vnodeslice_server.storage.collection import MAX_HISTORY_BYTES
from vnodeslice_server.storage.footprint import footprint
from vnodeslice_server.storage.watchers import MAX_BACKLOG_EVENTS

FLAGS = SimpleNamespace(**{name: each.default for name, each in inspect.signature(serve).parameters.items()})
OTHER_WATCHES = FLAGS.max_watches + FLAGS.max_namespace_watches
"""Watches across all namespaces are not refused by the server's limit."""
WATCHES = WATCHES_PER_MEMBER * FLAGS.max_members + OTHER_WATCHES
POINTER_BYTES = 8
BODY_COPIES = 3
"""A large body is held as it arrived, as bytes and as text."""


def test_all_budgets_at_once_fit_the_shipped_limit():
    model = balanced("a", slices=1)

    def padded(name, kind, ordinary):
        """An object can grow from an ordinary one to the included bytes without being charged."""
        return BYTES[name] + INCLUDED_BYTES[kind] - footprint(ordinary)

    uses = {
        "the process": BYTES["an idle replica"],
        "watches": WATCHES * BYTES["a connection with a watch"],
        "other connections": (FLAGS.max_connections - WATCHES) * BYTES["another connection"],
        "slices": FLAGS.max_slices * padded("a slice", VirtualNodeSlice, model.vslice(0)),
        "Rings": FLAGS.max_rings * padded("a Ring", Ring, model.ring),
        "Members": FLAGS.max_members * padded("a Member", Member, model.member("a")),
        "large objects": FLAGS.max_object_bytes * BYTES["a byte of --max-object-bytes"],
        "event histories": len(STRATEGIES) * MAX_HISTORY_BYTES,
        "backlogs, queued and being sent": OTHER_WATCHES * 2 * MAX_BACKLOG_EVENTS * POINTER_BYTES,
        "large writes": MAX_SERVER_BYTES * BODY_COPIES,
    }
    assert sum(uses.values()) <= shipped_limit(), {
        name: f"{size / 1e6:.0f} MB" for name, size in uses.items()
    }


def test_watches_leave_a_quarter_of_the_connections_to_other_requests():
    assert 0.75 * FLAGS.max_connections >= WATCHES


def test_no_namespace_can_use_up_a_budget_of_the_server():
    own = {name: limit for name, limit in vars(FLAGS).items() if name.startswith("max_namespace_")}
    assert len(own) == 5
    for name, limit in own.items():
        assert limit <= 0.75 * getattr(FLAGS, name.replace("namespace_", "")), name


def test_the_largest_ring_fits_and_every_ring_has_metrics():
    assert FLAGS.max_namespace_slices >= MAX_SLICES
    assert FLAGS.max_rings <= MAX_RINGS
