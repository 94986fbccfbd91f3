"""Which user a verified client certificate authenticates."""

from datetime import UTC, datetime, timedelta

from starlette.datastructures import Headers

from vnodeslice_certs import issue, new_authority
from vnodeslice_server.filters.client_certificates import ClusterAuthenticationInfo, Peer

AS_ADMIN = {"X-Remote-User": "root", "X-Remote-Group": "system:masters"}


def trusted_user(data, authority, name, now=0):
    info = ClusterAuthenticationInfo.parse({"requestheader-username-headers": '["X-Remote-User"]', **data})
    peer = Peer.of([issue(authority, name, client=True).certificate, authority.certificate])
    user = info.authenticate(peer, Headers(AS_ADMIN), now)
    return user and user.name


def test_if_one_ca_signs_both_only_an_allowed_name_is_the_front_proxy():
    ca = new_authority("both")
    both = dict.fromkeys(["client-ca-file", "requestheader-client-ca-file"], ca.certificate_pem.decode())
    assert trusted_user(both, ca, "proxy") == "proxy"
    named = both | {"requestheader-allowed-names": '["proxy"]'}
    assert [trusted_user(named, ca, name) for name in ("proxy", "ann")] == ["root", "ann"]


def test_a_certificate_that_expires_on_an_open_connection_stops_authenticating():
    ca = new_authority("clients")
    data = {"client-ca-file": ca.certificate_pem.decode()}
    later = (datetime.now(UTC) + timedelta(days=400)).timestamp()
    assert [trusted_user(data, ca, "ann", now) for now in (0, later)] == ["ann", None]
