"""A real pipe that stands in for a log collector."""

import os
import threading


class Pipe:
    """Nobody reads it until `start_reading`. Give `fd` to a process, and then call `handed_over`."""

    def __init__(self):
        self._read_fd, self.fd = os.pipe()
        self._chunks = []
        self._reader = threading.Thread(target=self._read, daemon=True)

    def fill(self):
        """Leave no room for even one byte."""
        os.set_blocking(self.fd, False)
        try:
            while True:
                os.write(self.fd, b"\n" * 4096)
        except BlockingIOError:
            os.set_blocking(self.fd, True)
        return self

    def handed_over(self):
        os.close(self.fd)

    def start_reading(self):
        self._reader.start()

    def text(self):
        return b"".join(self._chunks).decode(errors="replace").lstrip("\n")

    def text_at_end(self):
        self._reader.join(60)
        assert not self._reader.is_alive(), "the pipe is still open"
        return self.text()

    def close(self):
        """Call this when the writers have ended, or to show them a collector that has gone."""
        if self._reader.ident is not None:
            self._reader.join(60)
        if self._read_fd is not None:
            os.close(self._read_fd)
            self._read_fd = None

    def _read(self):
        while chunk := os.read(self._read_fd, 1 << 16):
            self._chunks.append(chunk)
