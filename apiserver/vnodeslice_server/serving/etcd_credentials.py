"""The server's credentials for etcd, which are reloaded when their files change."""

from collections.abc import Callable

from vnodeslice_certs import PairFiles, encode_certificates, parse_certificates, read_file
from vnodeslice_server.serving.options import Options
from vnodeslice_server.storage.options import EtcdOptions
from vnodeslice_server.transport.tls import expiries_in, follow_files, read_chain


class EtcdCredentials:
    def __init__(self, flags: Options) -> None:
        self._flags = flags
        self.options = self._read()

    async def run(self, on_change: Callable[[EtcdOptions], None]) -> None:
        def use(changed: EtcdOptions) -> None:
            on_change(changed)
            self.options = changed

        await follow_files("credentials for etcd", self.options, self._read, use)

    def expiries(self) -> dict[str, float]:
        return {
            "etcd-client": min(expiries_in(self.options.certificate)),
            "etcd-ca": max(expiries_in(self.options.ca)),
        }

    def _read(self) -> EtcdOptions:
        flags = self._flags
        certificate, key = read_chain(PairFiles(flags.etcd_certfile, flags.etcd_keyfile))
        authorities = parse_certificates(read_file(flags.etcd_cafile), str(flags.etcd_cafile))
        return EtcdOptions(
            flags.etcd_endpoints(), flags.etcd_prefix, encode_certificates(authorities), certificate, key
        )
