"""The Python programs in the README and the docs run against a real control plane."""

import itertools
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[3]


def code_in(page):
    return re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def test_the_code_in_the_docs_works_in_a_users_own_folder(tmp_path):
    """The programs act on a whole cluster, so they get their own, from the `vnodeslice_sandbox` fixture."""
    pages = ("docs/start.md", "docs/guides/controller.md", "docs/guides/migrating.md")
    for code in itertools.chain.from_iterable(map(code_in, pages)):
        compile(code, "a block of the docs", "exec")
        if name := re.match(r"# (\w+\.py)\n", code):
            (tmp_path / name[1]).write_text(code)
    (tmp_path / "readme.py").write_text(code_in("README.md")[0])
    shutil.copy(ROOT / "examples" / "minimal.py", tmp_path)
    shutil.copy(Path(__file__).with_name("user_programs.py"), tmp_path / "test_programs.py")
    command = [sys.executable, "-m", "pytest", "--basetemp", str(tmp_path / "t")]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert "== 6 passed" in result.stdout, result.stdout + result.stderr
