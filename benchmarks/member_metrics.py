"""Reads a member's state from its health port, so that benchmarks need only the client's public API."""

import http.client
import socket
from contextlib import closing

from prometheus_client.parser import text_string_to_metric_families

HOST = "127.0.0.1"
_READ = tuple(
    f"vnodeslice_{name}" for name in ("slices", "queue_keys", "cached_objects", "lists", "deadline")
)


def free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


def read_state(port: int) -> dict[str, float]:
    with closing(http.client.HTTPConnection(HOST, port, timeout=60)) as connection:
        connection.request("GET", "/metrics")
        text = connection.getresponse().read().decode()
    # Parsing the histograms would take milliseconds from the processes that are being measured.
    text = "\n".join(line for line in text.splitlines() if line.startswith(_READ))
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    def total(name: str, **labels: str) -> float:
        return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())

    return {
        "open": total("vnodeslice_slices", stage="open"),
        "queued": total("vnodeslice_queue_keys", state="queued"),
        "objects": total("vnodeslice_cached_objects"),
        "lists": total("vnodeslice_lists_total"),
        "deadline": total("vnodeslice_deadline_seconds"),
    }
