"""Checks the certificates in the Secrets and the caBundle, and those that the server has loaded."""

import base64
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta

from cryptography import x509

from vnodeslice_certs import CertificateError, describe, is_signed_by, parse_certificates
from vnodeslice_tools.doctor.api import INSTALL
from vnodeslice_tools.doctor.check_results import CheckResult, failed, ok, or_ok, warning
from vnodeslice_tools.doctor.facts import Facts, Unknown, known
from vnodeslice_tools.shipped import Manifest, condition

WARN_BEFORE = timedelta(days=21)
"""cert-manager and the CronJob both renew earlier than this."""

_ROTATE = "Run `vnodeslice certs rotate {}`, and see why cert-manager or the CronJob has not renewed it."
_ROTATE_CA = "Run `vnodeslice certs rotate {} --ca`, or see why cert-manager has not renewed it."
_ROTATE_IN_CLUSTER = "This certificate belongs to the cluster. Rotate it there, and the server reloads it."
_RENEWAL = {
    "serving": _ROTATE.format("serving"),
    "serving-ca": _ROTATE_CA.format("serving"),
    "etcd": _ROTATE.format("etcd"),
    "etcd-client": _ROTATE.format("etcd"),
    "etcd-ca": _ROTATE_CA.format("etcd"),
}
_REISSUE = "Run `vnodeslice install` again to reissue it and set the caBundle, or fix it in cert-manager."


def name(facts: Facts) -> Iterator[CheckResult]:
    """Check that the serving certificate names the Service, and is signed by a CA in the caBundle."""
    failure, spec = facts.request_failure, _spec(facts)
    if (rejection := _rejection(facts)) and "expired" not in rejection:
        yield failed(rejection, _REISSUE)
        return
    if spec.get("insecureSkipTLSVerify"):
        yield failed("the APIService has insecureSkipTLSVerify, so the server can be impersonated", INSTALL)
        return
    service = spec.get("service", {"name": "vnodeslice", "namespace": facts.namespace})
    host, secret = f"{service['name']}.{service['namespace']}.svc", facts.serving_secret
    if isinstance(secret, dict):
        try:
            yield from or_ok(_serving_problems(secret, host, spec), f"the serving certificate is for {host}")
        except CertificateError as error:
            yield failed(str(error), _REISSUE)
    elif failure is None:
        known(facts.api_service)
        yield ok(f"kube-apiserver accepts the serving certificate for {host}")
    else:
        known(secret)
        raise Unknown("the server does not respond, and there is no Secret vnodeslice-serving to read")


def expiry(facts: Facts) -> Iterator[CheckResult]:
    expiries: list[tuple[datetime, str, str]] = []
    problems = []
    for kind, source, encoded in _stored_certificates(facts):
        try:
            dates = [each.not_valid_after_utc for each in _parse(encoded, source)]
        except CertificateError as error:
            problems.append(failed(str(error), _REISSUE))
        else:
            # A CA bundle is valid until its last CA expires, but a chain only until its first link does.
            expiries.append(((max if kind.endswith("-ca") else min)(dates), kind, source))
    if not isinstance(facts.samples, Unknown):
        for sample in facts.metric("certificate_expiration_timestamp_seconds"):
            kind = sample.labels["certificate"]
            expiries.append(
                (datetime.fromtimestamp(sample.value, UTC), kind, f"the server's {kind} certificate")
            )
    for end, kind, source in sorted(expiries):
        if end <= facts.now:
            problems.append(failed(f"{source} expired on {end:%F}", _RENEWAL.get(kind, _ROTATE_IN_CLUSTER)))
        elif end - facts.now < WARN_BEFORE:
            problems.append(warning(f"{source} expires on {end:%F}", _RENEWAL.get(kind, _ROTATE_IN_CLUSTER)))
    if "x509: certificate has expired" in (rejection := _rejection(facts)):
        problems.append(failed(rejection, _RENEWAL["serving"]))
    yield from problems
    if not any(kind == "serving" for _, kind, _ in expiries):
        known(facts.serving_secret)
        known(facts.samples)
    if expiries and not problems:
        yield ok(f"the first of {len(expiries)} to expire is {min(expiries)[2]}, on {min(expiries)[0]:%F}")


def _rejection(facts: Facts) -> str:
    """From Kubernetes 1.36 the APIService's probe fails first, and a request then gets only a plain 503."""
    if facts.request_failure is None:
        return ""
    available = condition(facts.api_service, "Available") if isinstance(facts.api_service, dict) else {}
    for text in (facts.request_failure.reason, available.get("message", "")):
        if "x509" in text:
            return f"kube-apiserver says: {text[text.index('x509') :]}"
    return ""


def _serving_problems(secret: Manifest, host: str, spec: Manifest) -> Iterator[CheckResult]:
    source = f"the Secret {secret['metadata']['name']}"
    chain = _parse(secret.get("data", {}).get("tls.crt", ""), source)
    hosts = describe(chain[0]).hosts
    if not {host, f"*.{host.partition('.')[2]}"} & set(hosts):
        yield failed(
            f"the certificate in {source} is for {', '.join(hosts) or 'no host'}, not {host}", _REISSUE
        )
    if spec:
        bundle = _parse(spec.get("caBundle", ""), "the APIService's caBundle")
        if not any(link == ca or is_signed_by(link, ca) for link in chain for ca in bundle):
            yield failed(f"no CA in the APIService's caBundle signed the certificate in {source}", _REISSUE)


def _stored_certificates(facts: Facts) -> Iterator[tuple[str, str, str]]:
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
