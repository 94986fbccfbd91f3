"""Makes a TLS context that trusts and presents the same certificates as kubectl's."""

import contextlib
import re
import ssl
import tempfile
import textwrap
from dataclasses import dataclass, field

from vnodeslice._kube.documents import to_text
from vnodeslice._kube.errors import ConfigurationError

_BLOCK = re.compile(r"-----BEGIN ([A-Z0-9 ]+)-----((?:(?!-----).)*)-----END ", re.DOTALL)
_KEY_LABELS = ("PRIVATE KEY", "RSA PRIVATE KEY", "EC PRIVATE KEY")


@dataclass(frozen=True)
class TlsConfig:
    """The contents of PEM files. Without an `authority`, the system's CAs are trusted."""

    authority: bytes | None = None
    certificate: bytes | None = None
    key: bytes | None = field(default=None, repr=False)
    verify: bool = True
    server_name: str | None = None

    def context(self) -> ssl.SSLContext:
        # From Python 3.13, the strict mode of create_default_context refuses the CAs of many clusters.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        # Go trusts every certificate that it is given, whether or not that is a root.
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        if not self.verify:
            context.check_hostname = False
            context.verify_mode = ssl.CERT_NONE
        elif self.authority is None:
            context.load_default_certs()
        else:
            _trust(context, self.authority)
        if self.certificate is not None:
            _present(context, self.certificate, self.key or self.certificate)
        return context


def reason(error: ssl.SSLError) -> str:
    """OpenSSL's reason in plain words, without its codes and source lines."""
    return (getattr(error, "reason", None) or "invalid data").lower().replace("_", " ")


def _trust(context: ssl.SSLContext, authority: bytes) -> None:
    for certificate in _certificates(authority, "certificate-authority"):
        with contextlib.suppress(ssl.SSLError):  # Go also skips a damaged certificate in a bundle.
            context.load_verify_locations(cadata=certificate)
    if not context.cert_store_stats()["x509"]:
        raise ConfigurationError("the certificate-authority holds no PEM certificate")


def _present(context: ssl.SSLContext, certificate: bytes, key: bytes) -> None:
    if not (chain := "".join(_certificates(certificate, "client-certificate"))):
        raise ConfigurationError("the client-certificate holds no PEM certificate")
    keys = [(label, body) for label, body in _blocks(key, "client-key") if label.endswith("PRIVATE KEY")]
    if not keys:
        raise ConfigurationError("the client-certificate needs a client-key that holds a PEM private key")
    label, body = keys[0]
    if "ENCRYPTED" in label or body.startswith("Proc-Type"):
        raise ConfigurationError("the client-key is encrypted; decrypt it with `openssl pkey`")
    failures = []
    for attempt in sorted(_KEY_LABELS, key=label.__ne__):  # Go tries each format, whatever the label says.
        try:
            # OpenSSL takes a key only from a file. No key stays on disk after this block.
            with tempfile.NamedTemporaryFile("w") as file:
                file.write(chain + _pem(attempt, body))
                file.flush()
                return context.load_cert_chain(file.name, password="")
        except ssl.SSLError as error:
            failures.append(reason(error))
        except OSError as error:
            raise ConfigurationError(f"a client-certificate needs a writable /tmp: {error}") from None
    raise ConfigurationError(
        f"the client-certificate and client-key are not a matching, usable pair: {failures[0]}"
    )


def _certificates(data: bytes, name: str) -> list[str]:
    return [_pem(label, body) for label, body in _blocks(data, name) if label.endswith("CERTIFICATE")]


def _blocks(data: bytes, name: str) -> list[tuple[str, str]]:
    """Return each PEM block's label, and its body without whitespace."""
    text = to_text(data, f"the {name}", errors="ignore").encode("ascii", errors="ignore").decode()
    return [(label, "".join(body.split())) for label, body in _BLOCK.findall(text)]


def _pem(label: str, body: str) -> str:
    return f"-----BEGIN {label}-----\n{textwrap.fill(body, 64)}\n-----END {label}-----\n"
