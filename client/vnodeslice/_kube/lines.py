"""Splits the bytes of a watch response into lines."""

from vnodeslice._kube.errors import Unreachable

# etcd holds objects of 1.5 MB by default, and JSON's escapes can make one six times as long.
MAX_LINE_BYTES = 64 << 20


class LineSplitter:
    """Returns complete, non-blank lines, in linear time however the bytes are cut into chunks."""

    def __init__(self, max_line_bytes: int = MAX_LINE_BYTES) -> None:
        self._max_line_bytes = max_line_bytes
        self._partial = bytearray()

    def feed(self, chunk: bytes) -> list[bytes]:
        lines = []
        start = 0
        # find() is as fast as memchr, while split() compares byte by byte.
        while (end := chunk.find(b"\n", start)) >= 0:
            line = chunk[start:end]
            if self._partial:
                line = bytes(self._partial) + line
                self._partial.clear()
            if line and not line.isspace():
                lines.append(line)
            start = end + 1
        self._partial += chunk[start:]
        if len(self._partial) > self._max_line_bytes:
            raise Unreachable(f"the stream holds a line of more than {self._max_line_bytes} bytes")
        return lines

    def finish(self) -> None:
        if self._partial.strip():
            raise Unreachable("the stream was cut in the middle of a line")
