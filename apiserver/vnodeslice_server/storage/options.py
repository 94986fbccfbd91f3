"""Where etcd is, and the credentials for it."""

import ssl
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class EtcdOptions:
    endpoints: Sequence[str]
    """Each endpoint is host:port."""
    prefix: str
    ca: bytes
    certificate: bytes
    key: bytes = field(repr=False)

    def tls_context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # The CA may be an intermediate one.
        context.load_verify_locations(cadata=self.ca.decode())
        with tempfile.NamedTemporaryFile() as file:  # The ssl module reads keys only from files.
            file.write(self.certificate + b"\n" + self.key)
            file.flush()
            context.load_cert_chain(file.name)
        return context
