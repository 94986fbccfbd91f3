"""The `vnodeslice` command. A plain install has it too, so this module needs only the standard library."""

import shlex
import sys

from vnodeslice_tools._text import printable
from vnodeslice_tools.errors import ToolError

_SERVER_MODULES = {
    "aetcd",
    "cachetools",
    "cryptography",
    "google",
    "grpc",
    "hypercorn",
    "jsonpatch",
    "starlette",
    "typer",
    "uvloop",
}
_TOOLS_MODULES = {"rattler", "rich"}


def main() -> None:
    try:
        _run()
    except ModuleNotFoundError as error:
        module = (error.name or "").partition(".")[0]
        if module not in _SERVER_MODULES | _TOOLS_MODULES:
            raise
        extra = "server" if sys.argv[1:2] == ["serve"] else "tools"
        sys.exit(
            f"error: this command needs the `{extra}` extra ({module} is missing). To add it:\n"
            f"  {shlex.quote(sys.executable)} -m pip install 'vnodeslice[{extra}]'"
        )


def _run() -> None:
    from vnodeslice_certs import CertificateError
    from vnodeslice_tools.commands import app

    try:
        app(prog_name="vnodeslice")
    except (ToolError, CertificateError, OSError) as error:
        sys.exit(f"error: {printable(str(error))}")


if __name__ == "__main__":
    main()
