"""A sample CA and leaf, and an in-memory TLS handshake."""

import contextlib
import ssl
from datetime import UTC, datetime

from vnodeslice_certs import (
    PairFiles,
    issue,
    new_authority,
)

NOW = datetime.now(UTC)
CA = new_authority("ca")
LEAF = issue(CA, "leaf", hosts=["a.example", "127.0.0.1"], client=True, organizations=["team"])


def handshake(tmp_path, server, server_trusts, client, client_trusts, host="a.example"):
    """Run a mutual TLS handshake in memory, verified as strictly as Python 3.13 does by default."""

    def context(protocol, pair, bundle):
        files = PairFiles.named(tmp_path, "pair")
        files.write(pair)
        made = ssl.SSLContext(protocol)
        made.verify_mode = ssl.CERT_REQUIRED
        made.verify_flags |= ssl.VERIFY_X509_STRICT
        made.load_cert_chain(files.certificate, files.key)
        made.load_verify_locations(cadata=bundle.decode())
        return made

    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    ends = [
        context(ssl.PROTOCOL_TLS_CLIENT, client, client_trusts).wrap_bio(down, up, server_hostname=host),
        context(ssl.PROTOCOL_TLS_SERVER, server, server_trusts).wrap_bio(up, down, server_side=True),
    ]
    for end in ends * 3:
        with contextlib.suppress(ssl.SSLWantReadError):
            end.do_handshake()
    return dict(part[0] for part in ends[1].getpeercert()["subject"])
