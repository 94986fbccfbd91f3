"""Every certificate is replaced while controllers work and requests flow, with no restart."""

import base64
import contextlib
import ssl
import threading
from datetime import timedelta

import pytest
import requests
from cryptography import x509

from tests.support import API, Api, wait_for
from tests.support.scrape import Scrape
from tests.support.steady_controllers import steady_controllers
from vnodeslice_certs import PairFiles, issue, new_authority, write_file

REPLICAS = ("server-0", "server-1")
HOSTS = ["vnodeslice.vnodeslice-system.svc", "localhost", "127.0.0.1"]
API_SERVICE = "/apis/apiregistration.k8s.io/v1/apiservices/v1.loadbalance.k8s.io"
AUTHENTICATION = "/api/v1/namespaces/kube-system/configmaps/extension-apiserver-authentication"
RINGS = f"{API}/rings"


@pytest.fixture(scope="module")
def sandbox(new_module_sandbox):
    """These replicas run without flow control, so that this mode is tested too."""
    return new_module_sandbox(replicas=2, server_args=["--no-flow-control"])


@pytest.fixture(scope="module")
def controllers(sandbox):
    with steady_controllers(sandbox, lease_seconds=6) as controllers:
        yield controllers


@contextlib.contextmanager
def under_load(sandbox, controllers):
    """Send requests through kube-apiserver during the block, and check that none fails."""
    done, results = threading.Event(), []

    def send_requests():
        with Api(sandbox) as own:
            while not done.wait(0.02):
                reply = own.get(RINGS)
                results.append("ok" if reply.ok else reply.text)

    thread = threading.Thread(target=send_requests)
    thread.start()
    try:
        yield
        count = len(results)
        wait_for(lambda: len(results) > count + 10, "more requests")
    finally:
        done.set()
        thread.join()
    controllers.assert_undisturbed()
    assert set(results) == {"ok"}


def served_certificates(sandbox):
    addresses = [("127.0.0.1", sandbox.process(name).port) for name in REPLICAS]
    return {x509.load_pem_x509_certificate(ssl.get_server_certificate(each).encode()) for each in addresses}


def install_certificate(sandbox, pair):
    sandbox.pki.serving.write(pair)
    wait_for(lambda: served_certificates(sandbox) == {pair.certificate}, "the new certificate")


def expiry(sandbox, replica, certificate):
    name = "vnodeslice_certificate_expiration_timestamp_seconds"
    return Scrape.of(sandbox, replica).sum(name, certificate=certificate)


def logged(sandbox, text):
    return all(text in sandbox.log(name).read_text() for name in REPLICAS)


def test_without_flow_control_responses_name_no_priority_level(sandbox):
    with Api(sandbox, "server-0") as replica:
        assert "X-Kubernetes-PF-PriorityLevel-UID" not in replica.get(RINGS).headers


def test_the_serving_certificate_rotates_and_an_invalid_one_is_ignored(sandbox, controllers):
    pki = sandbox.pki
    with under_load(sandbox, controllers):
        old, new = (
            served_certificates(sandbox),
            issue(pki.serving_ca.read(), "v", hosts=HOSTS, lifetime=timedelta(days=7)),
        )
        write_file(
            pki.serving.certificate, new.certificate_pem, private=False
        )  # The old key does not match it.
        wait_for(lambda: logged(sandbox, "keeping the old serving certificate"), "the warning")
        assert served_certificates(sandbox) == old
        install_certificate(sandbox, new)
    assert expiry(sandbox, "server-0", "serving") == new.certificate.not_valid_after_utc.timestamp()


def test_the_serving_ca_rotates_with_the_ca_bundle(sandbox, api, controllers):
    def trust(bundle):
        api.merge(API_SERVICE, {"spec": {"caBundle": base64.b64encode(bundle).decode()}})

    old, new = sandbox.pki.serving_ca.read(), new_authority("next-serving-ca")
    with under_load(sandbox, controllers):
        trust(old.certificate_pem + new.certificate_pem)
        controllers.assert_undisturbed()
        install_certificate(sandbox, issue(new, "v", hosts=HOSTS))
        trust(new.certificate_pem)
        sandbox.pki.serving_ca.write(new)


def test_the_front_proxy_ca_rotates_and_the_old_one_is_no_longer_trusted(sandbox, api, controllers, tmp_path):
    pki, authority = sandbox.pki, new_authority("next-front-proxy-ca")
    old, new = PairFiles.named(tmp_path, "old"), PairFiles.named(tmp_path, "new")
    old.write(pki.front_proxy_client.read())
    new.write(issue(authority, "front-proxy-client", client=True))
    as_admin = {"X-Remote-User": "root", "X-Remote-Group": "system:masters"}

    def accepted(files):
        def by(name):
            with Api(sandbox, name, cert=files) as replica, contextlib.suppress(requests.ConnectionError):
                return replica.get(RINGS, headers=as_admin).ok
            return False

        return {by(name) for name in REPLICAS}

    def only_the_new_is_listed():
        # kube-apiserver adds to this bundle, and removes only expired certificates from it.
        key, pem = "requestheader-client-ca-file", authority.certificate_pem.decode()
        api.merge(AUTHENTICATION, {"data": {key: pem}})
        return accepted(old) == {False} and api.read(AUTHENTICATION)["data"][key] == pem

    with under_load(sandbox, controllers), Api(sandbox, "server-0", cert=old) as kept_open:
        assert accepted(new) == {False}
        both = pki.front_proxy_ca.certificate.read_bytes() + authority.certificate_pem
        write_file(pki.front_proxy_ca.certificate, both, private=False)
        wait_for(lambda: accepted(new) == {True}, "the new CA to be trusted", timeout=90)
        assert kept_open.get(RINGS, headers=as_admin).ok
        pki.front_proxy_client.write(new.read())
        controllers.assert_undisturbed()
        pki.front_proxy_ca.write(authority)
        wait_for(only_the_new_is_listed, "the old CA to be dropped", timeout=90)
        assert kept_open.get(RINGS, headers=as_admin).status_code == 401


def test_the_etcd_client_certificate_rotates(sandbox, api, controllers):
    pki, ring = sandbox.pki, f"{controllers.path}/rings"
    new = issue(pki.etcd_ca.read(), "next-etcd-client", client=True, lifetime=timedelta(days=7))
    with under_load(sandbox, controllers), api.watch(ring) as events:
        name = next(events)["object"]["metadata"]["name"]
        pki.etcd_client.write(new)
        # The etcd watch is the last call to leave the old connection, more than a lease later.
        wait_for(lambda: logged(sandbox, "moved to another connection"), "the watch on etcd to move")
        api.merge(f"{ring}/{name}", {"metadata": {"labels": {"rotated": "yes"}}})
        assert any(event["object"]["metadata"].get("labels") for event in events)
    assert expiry(sandbox, "server-1", "etcd-client") == new.certificate.not_valid_after_utc.timestamp()

    # Check that the replicas really present these files to etcd.
    pki.etcd_client.write(issue(new_authority("unknown"), "untrusted", client=True))
    wait_for(lambda: api.get(RINGS).status_code == 503, "etcd to refuse the untrusted certificate")
    pki.etcd_client.write(new)
    wait_for(lambda: api.get(RINGS).ok, "etcd to be reached again")


def test_a_wrong_san_fails_every_request_although_the_api_service_is_available(sandbox, api):
    ca = sandbox.pki.serving_ca
    install_certificate(sandbox, issue(ca.read(), "v", hosts=["127.0.0.1"]))
    # A changed caBundle makes kube-apiserver reconnect.
    bundle = ca.certificate.read_bytes() + new_authority("spare").certificate_pem
    api.merge(API_SERVICE, {"spec": {"caBundle": base64.b64encode(bundle).decode()}})
    wait_for(lambda: HOSTS[0] in api.get(RINGS).text, "the error to name the SAN")
    assert [each["status"] for each in api.read(API_SERVICE)["status"]["conditions"]] == ["True"]
    install_certificate(sandbox, issue(ca.read(), "v", hosts=HOSTS))
    wait_for(lambda: api.get(RINGS).ok, "the API to answer again")
