"""Each safety rule of the protocol is labelled in the one place in the source that keeps it."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_each_safety_rule_has_exactly_one_label():
    protocol = (ROOT / "docs" / "internals" / "protocol.md").read_text()
    rules = re.findall(r"^(\d+)\. \*\*", protocol.partition("## Safety rules")[2].partition("\n## ")[0], re.M)
    source = "".join(
        path.read_text() for top in ("client", "apiserver") for path in (ROOT / top).rglob("*.py")
    )
    assert rules
    assert sorted(re.findall(r"Safety rule (\d+):", source)) == rules
