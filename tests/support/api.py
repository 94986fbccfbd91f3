"""An HTTP client for the API servers of a sandbox."""

import contextlib
import json

import requests
import yaml

API = "/apis/loadbalance.k8s.io/v1"


class Api(requests.Session):
    """A `requests` session that takes paths: `api.get(f"{API}/rings").json()`. No status code raises.

    By default it calls kube-apiserver as the administrator. `process="server-0"` calls a replica directly.
    `kubeconfig=` uses another user's token. `cert=` (a PairFiles) sends a client certificate and no token.
    """

    def __init__(self, sandbox, process="kube-apiserver", *, kubeconfig=None, cert=None):
        super().__init__()
        self.trust_env = False
        self.url = sandbox.url(process)
        authority = sandbox.pki.cluster_ca if process == "kube-apiserver" else sandbox.pki.serving_ca
        self.verify = str(authority.certificate)
        if cert:
            self.cert = (str(cert.certificate), str(cert.key))
        else:
            config = yaml.safe_load((kubeconfig or sandbox.kubeconfig).read_text())
            self.headers["Authorization"] = f"Bearer {config['users'][0]['user']['token']}"

    def request(self, method, url, **options):
        options.setdefault("timeout", 60)
        return super().request(method, self.url + url, **options)

    def read(self, path, **params):
        """Send a GET that must succeed, and return the decoded body."""
        return _decoded(self.get(path, params=params))

    def create(self, path, body):
        """Send a POST that must succeed, and return the decoded body."""
        return _decoded(self.post(path, json=body))

    def merge(self, path, patch):
        """Send a merge patch that must succeed, and return the decoded body."""
        return _decoded(
            self.patch(path, json=patch, headers={"Content-Type": "application/merge-patch+json"})
        )

    @contextlib.contextmanager
    def watch(self, path, headers=None, **params):
        """Yield an iterator over a watch's decoded events. The watch is open when the block begins."""
        with self.get(path, params={"watch": "true", **params}, headers=headers, stream=True) as reply:
            assert reply.status_code == 200, reply.text
            yield (json.loads(line) for line in reply.iter_lines(chunk_size=None) if line)


def _decoded(reply):
    assert reply.ok, f"{reply.request.method} {reply.url}: {reply.status_code} {reply.text}"
    return reply.json()
