"""A replica whose standard output and standard error nobody reads."""

import json
import re

import pytest
import requests

from tests.integration.operations.runbook import command_line
from tests.support import API, Api, wait_for
from tests.support.pipes import Pipe
from tests.support.scrape import Scrape
from vnodeslice_tools.sandbox import _ports


@pytest.fixture
def replica(sandbox, namespace, piped):
    """`replica(stdout, stderr)` starts a replica with a store of its own, and returns it and its client."""
    with _ports.claim_block() as claim, Api(sandbox, "server-0") as api:
        port = claim.getsockname()[1] + 1
        api.url = f"https://127.0.0.1:{port}"

        def ready():
            try:
                return api.get("/readyz", timeout=10).ok
            except requests.ConnectionError:
                return False

        def start(stdout, stderr):
            own = [f"--secure-port={port}", f"--etcd-prefix=/{namespace}"]
            process = piped([*command_line(sandbox, "server-0"), *own], stdout, stderr)
            wait_for(ready, "the replica")
            return process, api

        yield start


def write(api, name, **options):
    path = f"{API}/namespaces/default/rings/none"
    assert api.delete(path, headers={"Audit-Id": str(name), **options}, timeout=10).status_code == 404


def dropped(api):
    return Scrape(api.get("/metrics").text).sum("vnodeslice_audit_lines_dropped_total")


def test_a_replica_serves_while_its_audit_log_is_blocked_and_accounts_for_every_line(replica):
    stdout, stderr = Pipe(), Pipe()
    stderr.start_reading()
    process, api = replica(stdout, stderr)
    long = {"User-Agent": "é" * 1024, "X-Forwarded-For": ",".join(["é" * 64] * 8)}
    for number in range(1000):
        write(api, number, **long)
    stdout.start_reading()
    lost = int(wait_for(lambda: re.search(r"Dropped (\d+) lines", stderr.text()), "the report")[1])
    assert lost == dropped(api) > 0
    write(api, "last")
    process.terminate()
    assert process.wait(30) == 0
    *kept, last = [json.loads(line)["auditID"] for line in stdout.text_at_end().splitlines()]
    assert (len(kept) + lost, kept == sorted(kept, key=int), last) == (1000, True, "last")


def test_a_replica_starts_serves_and_ends_with_a_closed_stdout_and_a_full_stderr(replica):
    (stdout := Pipe()).close()
    process, api = replica(stdout, Pipe().fill())
    for number in range(3):
        write(api, number)
    wait_for(lambda: dropped(api) == 3, "the count")
    process.terminate()
    assert process.wait(30) == 0
