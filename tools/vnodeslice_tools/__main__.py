"""The entry point. It is also installed without the extras, so it imports only the standard library."""

import re
import shlex
import sys
from pathlib import Path

from vnodeslice_tools._text import printable
from vnodeslice_tools.errors import ToolError

_CLUSTER_FLAG = re.compile(
    r"(?P<bare>--kubeconfig|--context|--namespace|-n)|--(kubeconfig|context|namespace)=.*|-n.+"
)


def main() -> None:
    try:
        _run()
    except ModuleNotFoundError as error:
        module = (error.name or "").partition(".")[0]
        if not module or module.startswith("vnodeslice") or module in sys.stdlib_module_names:
            raise  # no extra provides this module
        extra = "server" if sys.argv[1:2] == ["serve"] else "tools"
        sys.exit(
            f"error: this command needs the `{extra}` extra ({module} is missing). To install it:\n"
            f"  {shlex.quote(sys.executable)} -m pip install 'vnodeslice[{extra}]'"
        )


def _run() -> None:
    from vnodeslice_certs import CertificateError
    from vnodeslice_tools.commands import app

    plugin = Path(sys.argv[0]).name == "kubectl-vnodeslice"
    groups = {group.name for group in app.registered_groups}
    try:
        app(
            _normalize_kubectl_flags(sys.argv[1:], groups),
            prog_name="kubectl vnodeslice" if plugin else "vnodeslice",
        )
    except (ToolError, CertificateError, OSError) as error:
        sys.exit(f"error: {printable(str(error))}")


def _normalize_kubectl_flags(arguments: list[str], groups: set[str | None]) -> list[str]:
    """Move cluster flags from before the command to after it, and accept `-n=web` and `-o=json`."""
    rest = [re.sub(r"^(-[no])=", r"\1", argument) for argument in arguments]
    words: list[str] = []
    flags: list[str] = []
    while rest and (not words or words[-1] in groups):
        if flag := _CLUSTER_FLAG.fullmatch(rest[0]):
            count = 2 if flag["bare"] else 1
            flags, rest = flags + rest[:count], rest[count:]
        elif rest[0] in ("-h", "--help", "--version"):
            return [*words, rest[0]]
        elif rest[0].startswith("-"):
            return arguments  # let Typer reject this, rather than run without the flags
        else:
            words.append(rest.pop(0))
    return [*words, *flags, *rest] if words and words[-1] not in groups else words


if __name__ == "__main__":
    main()
