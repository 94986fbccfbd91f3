"""Tests how certificates and keys are written to disk."""

import stat

from tests.unit.certs.helpers import LEAF
from vnodeslice_certs import (
    PairFiles,
)


def test_a_key_is_private_even_where_the_old_file_was_not(tmp_path):
    files = PairFiles.named(tmp_path, "leaf")
    files.key.touch(mode=0o666)
    files.write(LEAF)
    assert stat.S_IMODE(files.key.stat().st_mode) == 0o600
    assert files.read().certificate == LEAF.certificate
    assert sorted(path.name for path in tmp_path.iterdir()) == ["leaf.crt", "leaf.key"]
