"""The sandbox's certificates: four CAs, as in a real cluster, and what each signs."""

from pathlib import Path

from cryptography.hazmat.primitives import serialization

from vnodeslice_certs import PairFiles, issue, new_authority, write_file
from vnodeslice_tools import shipped

FRONT_PROXY_USER = "front-proxy-client"
_LOOPBACK = ["localhost", "127.0.0.1"]


class Pki:
    """The paths of each certificate and key."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.cluster_ca = PairFiles.named(directory, "cluster-ca")
        self.kube_apiserver = PairFiles.named(directory, "kube-apiserver")
        self.admin = PairFiles.named(directory, "admin")
        self.front_proxy_ca = PairFiles.named(directory, "front-proxy-ca")
        self.front_proxy_client = PairFiles.named(directory, "front-proxy-client")
        self.serving_ca = PairFiles.named(directory, "serving-ca")
        self.serving = PairFiles.named(directory, "serving")
        self.etcd_ca = PairFiles.named(directory, "etcd-ca")
        self.etcd = PairFiles.named(directory, "etcd")
        self.etcd_client = PairFiles.named(directory, "etcd-client")
        self.service_account_key = directory / "service-account.key"
        self.service_account_public_key = directory / "service-account.pub"


def create_pki(pki: Pki) -> None:
    cluster = new_authority("sandbox-cluster-ca")
    pki.cluster_ca.write(cluster)
    pki.kube_apiserver.write(issue(cluster, "kube-apiserver", hosts=_LOOPBACK))
    pki.admin.write(issue(cluster, "admin", client=True, organizations=["system:masters"]))

    front_proxy = new_authority("sandbox-front-proxy-ca")
    pki.front_proxy_ca.write(front_proxy)
    pki.front_proxy_client.write(issue(front_proxy, FRONT_PROXY_USER, client=True))

    serving = new_authority("sandbox-serving-ca")
    pki.serving_ca.write(serving)
    pki.serving.write(
        issue(serving, shipped.NAME, hosts=[f"{shipped.NAME}.{shipped.NAMESPACE}.svc", *_LOOPBACK])
    )

    etcd = new_authority("sandbox-etcd-ca")
    pki.etcd_ca.write(etcd)
    pki.etcd.write(issue(etcd, shipped.ETCD, hosts=_LOOPBACK, client=True))
    pki.etcd_client.write(issue(etcd, "etcd-client", client=True))

    signer = new_authority("sandbox-service-accounts")
    public = signer.key.public_key().public_bytes(
        serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
    )
    write_file(pki.service_account_key, signer.key_pem, private=True)
    write_file(pki.service_account_public_key, public, private=False)
