from tests.support.model_ring import balanced
from vnodeslice_server.balancer.plan.status import status_write


def test_status_counts_are_throttled_but_conditions_are_not():
    def due():
        return status_write(model.view, model.plan().unbalanced_reason, model.now, model.as_of)

    model = balanced("a", slices=4)
    model.commit(due()[0])
    model.view.status_written_at = model.now
    assert due()[0] is None
    model.join("b")
    assert model.commit(due()[0]) == [True]
    model.join("c")
    assert due() == (None, model.now + 1)
