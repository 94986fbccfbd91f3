"""Runs fenced_sqlite.py. test_example_operators.py and tests/integration/docs run the other examples."""

import contextlib
import runpy
import sqlite3
from pathlib import Path

from tests.support import wait_for

EXAMPLES = Path(__file__).parents[3] / "examples"


def stop(process):
    process.terminate()
    assert process.wait(40) == 0
    assert "Traceback" not in process.output()


def test_the_fenced_sqlite_loop(sandbox, api, namespace, python, tmp_path):
    api.create(f"/api/v1/namespaces/{namespace}/configmaps", {"metadata": {"name": "a"}, "data": {"k": "v"}})
    database, program = tmp_path / "copies.db", EXAMPLES / "fenced_sqlite.py"

    def row():
        with (
            contextlib.closing(sqlite3.connect(database)) as connection,
            contextlib.suppress(sqlite3.OperationalError),
        ):
            return connection.execute("SELECT key, data, token FROM copies").fetchone()

    first = python(sandbox.kubeconfig, program, namespace, database)
    key, data, token = wait_for(row, "the first copy", timeout=60)
    assert (key, data) == (f"{namespace}/a", '{"k": "v"}')
    second = python(sandbox.kubeconfig, program, namespace, database)
    stop(first)
    wait_for(lambda: (row() or [0, 0, 0])[2] > token, "the successor's copy", timeout=60)
    stop(second)
    assert not runpy.run_path(str(program))["store"](str(database), key, "late", token)
    assert row()[1] == data
