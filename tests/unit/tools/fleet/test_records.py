"""Reading the record file of a replica."""

from pathlib import Path

from vnodeslice_tools.fleet.records import Recorder, RecordReader


def test_a_killed_replicas_work_lasts_until_its_death(tmp_path: Path):
    path = tmp_path / "a.jsonl"
    recorder = Recorder(path)
    done = recorder.began("done", 7, 1)
    recorder.began("cut-off", 7, 1)
    recorder.wrote(done, 0.0, 2)
    recorder.ended(done, finished=True)
    with path.open("a") as file:
        file.write('["ended",1,')
    first, second = RecordReader(path, "a").history(until=1e12)
    assert (first.key, first.finished, first.writes[0].version) == ("done", True, 2)
    assert (second.key, second.finished, second.end) == ("cut-off", False, 1e12)
