"""Tests the sandbox's port allocation."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from vnodeslice_tools.errors import ToolError
from vnodeslice_tools.sandbox import _ports


def test_a_restart_waits_a_limited_time_for_its_port():
    with _ports.listen(0) as old:
        port = old.getsockname()[1]
        with pytest.raises(ToolError, match=f"port {port}"):
            _ports.listen_again(port, seconds=0)
        threading.Timer(0.1, old.close).start()
        with _ports.listen_again(port) as new:
            assert new.getsockname()[1] == port


def test_sandboxes_that_start_at_once_get_different_ports(monkeypatch):
    monkeypatch.setattr(_ports, "_BLOCKS", _ports._BLOCKS[:40])
    with ThreadPoolExecutor(20) as pool:
        claims = list(pool.map(lambda _: _ports.claim_block(), range(20)))
    firsts = {claim.getsockname()[1] for claim in claims}
    for claim in claims:
        claim.close()
    assert len(firsts) == 20
