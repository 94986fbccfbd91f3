import threading

import pytest

from vnodeslice_tools.errors import ToolError
from vnodeslice_tools.sandbox import _ports


def test_a_restart_waits_for_its_port_but_not_for_ever():
    with _ports.listen(0) as old:
        port = old.getsockname()[1]
        with pytest.raises(ToolError, match=f"port {port}"):
            _ports.listen_again(port, seconds=0)
        threading.Timer(0.1, old.close).start()
        with _ports.listen_again(port) as new:
            assert new.getsockname()[1] == port
