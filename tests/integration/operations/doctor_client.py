"""Runs `vnodeslice doctor` in this process."""

import contextlib
import io
import json

from tests.support import wait_for
from vnodeslice_tools.commands import app


def doctor(kubeconfig, *args):
    """Return each check's results. The exit status must match them, and every problem needs a remedy."""
    status = 0
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            app(["doctor", f"--kubeconfig={kubeconfig}", "-o", "json", *args], standalone_mode=False)
        except SystemExit as end:
            status = end.code
    report, found = json.loads(output.getvalue()), {}
    for result in report["checks"]:
        assert result["remedy"] or result["status"] in ("ok", "skipped"), result
        found.setdefault(result["check"], []).append(result)
    assert status == report["failed"] == any(each["status"] == "failed" for each in report["checks"])
    return found


def wait_for_result(kubeconfig, check, status, text="", *args):
    """Wait for a result with this status and text in its message or remedy. Return the whole report."""
    report = {}

    def found():
        report.update(doctor(kubeconfig, *args))
        return any(f["status"] == status and text in f"{f['message']} {f['remedy']}" for f in report[check])

    try:
        wait_for(found, f"{check} to be {status} with {text!r}", timeout=60, interval=0.3)
    except AssertionError as error:
        raise AssertionError(f"{error}: {report}") from error
    return report


def statuses(report):
    return {check: "+".join(sorted({f["status"] for f in found})) for check, found in report.items()}
