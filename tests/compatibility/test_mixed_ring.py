"""Members of a release and current members share one ring, as they do during a rolling update or rollback."""

from vnodeslice_tools.demo.fleet import DemoFleet


def test_no_key_is_shared_or_forgotten_as_slices_move_between_versions(sandbox, namespace, released, current):
    spec = {"slices": 16, "settleSeconds": 0}
    with DemoFleet(sandbox, namespace, objects=48, ring_spec=spec) as fleet:

        def join(identity, tree):
            replica = fleet.start(identity, PYTHONPATH=tree.pythonpath)
            fleet.settle()
            tree.assert_imported_by(replica.process.pid)

        def leave(identity):
            fleet.terminate(identity)
            fleet.settle()

        join("released-0", released)
        join("current-0", current)
        leave("released-0")
        join("released-1", released)
        leave("current-0")
        verdict, history = fleet.verdict(), fleet.history()

    assert verdict.findings == []
    # Every key went from the release to the current code and back, so the checker had handoffs to check.
    assert {(move.after.key, move.before.member, move.after.member) for move in verdict.handoffs} == {
        (key, *members)
        for key in fleet.keys
        for members in [("released-0", "current-0"), ("current-0", "released-1")]
    }
    assert {work.member for work in history if work.writes} == {"released-0", "current-0", "released-1"}
