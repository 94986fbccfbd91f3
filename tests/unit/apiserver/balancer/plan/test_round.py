import math

import pytest

from tests.support.model_ring import ModelRing
from vnodeslice_server.balancer.actions import CommitWrites, SyncCache
from vnodeslice_server.balancer.plan.round import plan_round


def start_round(model):
    return plan_round(model.view, model.now, model.as_of, lambda: "uid", model.doubt_until)


def result_of(steps):
    with pytest.raises(StopIteration) as finished:
        next(steps)
    return finished.value.value


def test_a_round_commits_the_plan_then_the_status_then_syncs_the_cache():
    model = ModelRing(slices=1)
    steps = start_round(model)
    for key in ("virtualnodeslices/ns/web-00000", "rings/ns/web"):
        action = steps.send(None)
        assert isinstance(action, CommitWrites)
        assert ([write.key for write in action.writes], model.commit(*action.writes)) == ([key], [True])
    assert model.view.status_written_at == -math.inf, "the steps have not been told of the commit yet"
    assert isinstance(next(steps), SyncCache)
    assert (result_of(steps), model.view.status_written_at) == (model.now, model.now)
    assert result_of(start_round(model)) == math.inf
