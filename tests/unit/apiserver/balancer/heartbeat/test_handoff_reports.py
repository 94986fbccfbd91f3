from tests.support.model_ring import warming
from vnodeslice._api.kinds import Report
from vnodeslice_server.balancer.heartbeat import handoff_reports


def test_a_report_from_another_member_or_epoch_is_ignored():
    model, index = warming()
    vslice = model.vslice(index)
    other_epoch = Report(slice=vslice.obj.metadata.name, epoch=vslice.obj.status.epoch - 1)
    assert model.report("a", ready=[vslice], released=[other_epoch]) == []
    assert model.report("b", ready=[other_epoch, Report(slice="none", epoch=1)], released=[vslice]) == []


def test_a_repeated_report_changes_nothing():
    model, index = warming()
    vslice = model.vslice(index)
    assert model.report("b", ready=[vslice, vslice]) == [True]
    assert model.report("b", ready=[vslice]) == []
    assert model.report("a", released=[vslice, vslice]) == [True]
    assert model.report("a", released=[vslice]) == []
    assert model.owners()[index] == "b"


def test_a_release_while_warming_grants_to_the_target():
    model, index = warming()
    model.report("a", released=[model.vslice(index)])
    assert model.owners()[index] == "b"


def test_a_stopped_member_is_marked_leaving_then_released_then_deleted():
    model, _ = warming()
    steps = []
    while member := model.member("a"):
        steps.append(len(model.commit(*handoff_reports.writes_to_stop(member, model.cache, model.as_of))))
    assert steps == [1, 2, 1]
    assert model.counts() == {None: 1, "b": 1}
