"""What a replica's memory is spent on. benchmarks/memory_costs.py fails if it measures more than this."""

from kubernetes.utils import parse_quantity

from vnodeslice_tools import shipped

BYTES = {
    "an idle replica": 110_000_000,
    "a connection with a watch": 62_000,
    "another connection": 36_000,
    "a slice": 4_600,
    "a Ring": 45_000,
    "a Member": 10_000,
    "a byte of --max-object-bytes": 2.5,
}


def shipped_limit():
    server = shipped.container(shipped.pick(shipped.base(), "Deployment", shipped.NAME))
    return int(parse_quantity(server["resources"]["limits"]["memory"]))
