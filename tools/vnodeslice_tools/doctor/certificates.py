"""Checks of the certificates: those in Secrets, the caBundle, and those that the server has in use."""

import base64
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.exceptions import InvalidSignature

from vnodeslice_certs import CertificateError, describe, parse_certificates
from vnodeslice_tools.doctor.api import INSTALL
from vnodeslice_tools.doctor.facts import Facts, Unknown, known
from vnodeslice_tools.doctor.findings import Finding, failed, ok, or_ok, warning
from vnodeslice_tools.shipped import Manifest

WARN_BEFORE = timedelta(days=21)
"""cert-manager, and `install`, renew earlier than this."""

_OURS = "Run `vnodeslice certs rotate {}`, or see why cert-manager has not renewed it."
_CLUSTERS = "It is the cluster's own: rotate it there, and the server follows."
_RENEWAL = {
    "serving": _OURS.format("serving"),
    "serving-ca": _OURS.format("serving --ca"),
    "etcd": _OURS.format("etcd"),
    "etcd-client": _OURS.format("etcd"),
    "etcd-ca": _OURS.format("etcd --ca"),
}
_REISSUE = "Run `vnodeslice install` again, which issues it and sets the caBundle, or mend cert-manager's."


def name(facts: Facts) -> Iterator[Finding]:
    """That the serving certificate is for the Service, and from a CA of the caBundle."""
    failure, spec = facts.request_failure, _spec(facts)
    if failure and "x509" in failure.why and "expired" not in failure.why:
        yield failed(f"kube-apiserver says: {failure.why[failure.why.index('x509') :]}", _REISSUE)
        return
    if spec.get("insecureSkipTLSVerify"):
        yield failed("the APIService has insecureSkipTLSVerify, so anyone could pose as the server", INSTALL)
        return
    service = spec.get("service", {"name": "vnodeslice", "namespace": facts.namespace})
    host, secret = f"{service['name']}.{service['namespace']}.svc", facts.serving_secret
    if isinstance(secret, dict):
        try:
            yield from or_ok(_unfit(secret, host, spec), f"the serving certificate is for {host}")
        except CertificateError as error:
            yield failed(str(error), _REISSUE)
    elif failure is None:
        known(facts.api_service)
        yield ok(f"kube-apiserver takes the serving certificate for {host}")
    else:
        known(secret)
        raise Unknown("the server does not answer, and there is no Secret vnodeslice-serving to read")


def expiry(facts: Facts) -> Iterator[Finding]:
    ends: list[tuple[datetime, str, str]] = []
    problems = []
    for kind, source, encoded in _stored(facts):
        try:
            dates = [each.not_valid_after_utc for each in _parse(encoded, source)]
        except CertificateError as error:
            problems.append(failed(str(error), _REISSUE))
        else:
            # A bundle holds an old CA beside its successor, while a chain needs all of its links.
            ends.append(((max if kind.endswith("-ca") else min)(dates), kind, source))
    if not isinstance(facts.samples, Unknown):
        for sample in facts.metric("certificate_expiration_timestamp_seconds"):
            kind = sample.labels["certificate"]
            ends.append((datetime.fromtimestamp(sample.value, UTC), kind, f"the server's {kind} certificate"))
    for end, kind, source in sorted(ends):
        if end <= facts.now:
            problems.append(failed(f"{source} expired on {end:%F}", _RENEWAL.get(kind, _CLUSTERS)))
        elif end - facts.now < WARN_BEFORE:
            problems.append(warning(f"{source} expires on {end:%F}", _RENEWAL.get(kind, _CLUSTERS)))
    if (failure := facts.request_failure) and "x509: certificate has expired" in failure.why:
        says = f"kube-apiserver says: {failure.why[failure.why.index('x509') :]}"
        problems.append(failed(says, _RENEWAL["serving"]))
    yield from problems
    if not any(kind == "serving" for _, kind, _ in ends):
        known(facts.serving_secret)
        known(facts.samples)
    if ends and not problems:
        yield ok(f"the first of {len(ends)} to expire is {min(ends)[2]}, on {min(ends)[0]:%F}")


def _unfit(secret: Manifest, host: str, spec: Manifest) -> Iterator[Finding]:
    source = f"the Secret {secret['metadata']['name']}"
    chain = _parse(secret.get("data", {}).get("tls.crt", ""), source)
    hosts = describe(chain[0]).hosts
    if not {host, f"*.{host.partition('.')[2]}"} & set(hosts):
        yield failed(
            f"the certificate in {source} is for {', '.join(hosts) or 'no host'}, not {host}", _REISSUE
        )
    if spec:
        bundle = _parse(spec.get("caBundle", ""), "the APIService's caBundle")
        if not any(link == authority or _signed(link, authority) for link in chain for authority in bundle):
            yield failed(f"no CA in the APIService's caBundle signed the certificate in {source}", _REISSUE)


def _signed(certificate: x509.Certificate, authority: x509.Certificate) -> bool:
    try:
        certificate.verify_directly_issued_by(authority)
    except (ValueError, TypeError, InvalidSignature):
        return False
    return True


def _stored(facts: Facts) -> Iterator[tuple[str, str, str]]:
    if bundle := _spec(facts).get("caBundle"):
        yield "serving-ca", "the APIService's caBundle", bundle
    for kind, secret, key in (
        ("serving", facts.serving_secret, "tls.crt"),
        ("etcd", facts.etcd_secret, "tls.crt"),
        ("etcd-client", facts.etcd_client_secret, "tls.crt"),
        ("etcd-ca", facts.etcd_client_secret, "ca.crt"),
    ):
        if isinstance(secret, dict):
            yield (
                kind,
                f"{key} in the Secret {secret['metadata']['name']}",
                secret.get("data", {}).get(key, ""),
            )


def _spec(facts: Facts) -> Manifest:
    return facts.api_service["spec"] if isinstance(facts.api_service, dict) else {}


def _parse(encoded: str, source: str) -> list[x509.Certificate]:
    return parse_certificates(base64.b64decode(encoded), source)
