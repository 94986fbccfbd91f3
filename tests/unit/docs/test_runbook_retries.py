"""Runs a runbook against an etcdctl that fails as etcd does during an election."""

import subprocess

import pytest

from tests.integration.operations import runbook

FUNCTIONS = """
MEMBERS=(a b c) LOST=a
peer_url() { echo "url-$1"; }
sleep() { :; }
start_empty() { :; }
await_joined() { echo joined; }
echo "old, started, a, url-a" > members
ctl() {
  case "$2 $3" in
    "member list") cat members;;
    "member remove") : > members;;
    "member add") [ ! -s members ] && add;;
  esac
}
succeed() { echo "new, unstarted, , url-a" > members; }
"""


@pytest.mark.parametrize(
    ("add", "joins"),
    [
        pytest.param("[ -e tried ] && succeed || { touch tried; false; }", True, id="refused once"),
        pytest.param("succeed; false", True, id="timed out, but added"),
        pytest.param("false", False, id="always refused"),
    ],
)
def test_a_member_is_replaced_although_its_removal_starts_an_election(tmp_path, add, joins):
    script = f"{FUNCTIONS}add() {{ {add}; }}\n{runbook.steps('Replace a lost etcd member')}"
    result = subprocess.run(["bash", "-c", script], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (result.returncode == 0, "joined" in result.stdout) == (joins, joins), result.stderr
    assert (tmp_path / "members").read_text().startswith("new") == joins
