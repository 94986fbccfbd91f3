import subprocess
import sys

PROGRAM = r"""
import logging
from vnodeslice._logging import HANDLER_LOGGER, WorkLogger, log_to_stderr

log_to_stderr()
logging.getLogger().addHandler(fields := logging.StreamHandler())
fields.setFormatter(logging.Formatter("%(controller)s %(key)s %(token)d %(own)s"))
WorkLogger(HANDLER_LOGGER, "pods", "ns/100%", 7).info("%s", "one\nERROR two\x1b[2J", extra={"own": "field"})
"""


def test_a_handlers_records_have_its_fields_and_cannot_forge_a_record():
    result = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, check=True)
    first, *others = result.stderr.splitlines()
    assert first.endswith(" INFO 'ns/100%': one")
    assert others == [r"  ERROR two\x1b[2J", "pods ns/100% 7 field"]
