"""Formats untrusted text so that it is safe to print to a terminal."""

import os
from pathlib import Path


def printable(text: str) -> str:
    """Escape every control character but the line feed and the tab."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)


def log_tail(path: Path) -> str:
    """Return the last lines of a log, under a heading with its path."""
    with path.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - 16_384))
        lines = file.read().decode(errors="replace").splitlines()[-20:]
    return "\n".join([f"The end of {path}:", *(f"  {line[:400]}" for line in lines)])


def table(rows: list[list[str]]) -> str:
    """Lay out columns as kubectl does. Newlines and tabs in a cell are escaped."""
    cells = [[printable(cell).replace("\n", "\\n").replace("\t", "\\t") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
