"""Our credentials for etcd, which follow their files."""

import ssl

from vnodeslice_certs import PairFiles, encode_certificates, parse_certificates, read_file
from vnodeslice_server.serving.options import Options
from vnodeslice_server.serving.tls import expiries_in, follow_files, load_chain, read_chain
from vnodeslice_server.storage.etcd import Etcd, EtcdOptions


class EtcdAccess:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._current = self._read()
        self.etcd = Etcd(self._current)

    async def run(self) -> None:
        await follow_files("credentials for etcd", self._current, self._read, self._use)

    def expiries(self) -> dict[str, float]:
        return {
            "etcd-client": min(expiries_in(self._current.certificate)),
            "etcd-ca": max(expiries_in(self._current.ca)),
        }

    def context(self) -> ssl.SSLContext:
        """For plain HTTPS requests to etcd."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        context.load_verify_locations(cadata=self._current.ca.decode())
        load_chain(context, (self._current.certificate, self._current.key))
        return context

    def _use(self, changed: EtcdOptions) -> None:
        self.etcd.reconnect(changed)
        self._current = changed

    def _read(self) -> EtcdOptions:
        options = self._options
        certificate, key = read_chain(PairFiles(options.etcd_certfile, options.etcd_keyfile))
        authorities = parse_certificates(read_file(options.etcd_cafile), str(options.etcd_cafile))
        return EtcdOptions(
            options.etcd_endpoints(), options.etcd_prefix, encode_certificates(authorities), certificate, key
        )
