"""Certificates and keys on disk."""

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

from vnodeslice_certs._pem import CertificateError, KeyPair


def read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise CertificateError(f"cannot read {path}: {error.strerror}") from error


def write_file(path: Path, data: bytes, *, private: bool) -> None:
    """Replace a file atomically. A private file has mode 0600 before anything is written to it."""
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
            os.fchmod(descriptor, 0o600 if private else 0o644)
        Path(temporary).replace(path)
    except BaseException:
        Path(temporary).unlink(missing_ok=True)
        raise


@dataclass(frozen=True)
class PairFiles:
    """The paths of a certificate and its key."""

    certificate: Path
    key: Path

    @classmethod
    def named(cls, directory: Path, name: str) -> "PairFiles":
        return cls(directory / f"{name}.crt", directory / f"{name}.key")

    def read(self) -> KeyPair:
        return KeyPair.parse(read_file(self.certificate), read_file(self.key), str(self.certificate))

    def write(self, pair: KeyPair) -> None:
        """Replace each file atomically. A reader between the two writes sees a mismatch, and must retry."""
        self.key.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_file(self.key, pair.key_pem, private=True)
        write_file(self.certificate, pair.certificate_pem, private=False)
