"""`make test-cluster` builds the image. This checks what can be seen without building it."""

import re
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_build_gets_every_folder_of_the_wheel():
    wheel = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]["targets"]["wheel"]
    folders = {Path(path).parts[0] for path in [*wheel["packages"], *wheel["force-include"]]}
    assert set(re.findall(r"^COPY (\w+) \1$", (ROOT / "Dockerfile").read_text(), re.M)) == folders
