"""Others' text, made safe for a terminal."""


def printable(text: str) -> str:
    """Escape every control character but the line feed and the tab."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)
