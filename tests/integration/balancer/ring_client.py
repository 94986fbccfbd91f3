"""Acts as a member of a ring by sending the HTTP requests itself, without the client library."""

from tests.support import API, wait_for


class RingClient:
    def __init__(self, api, namespace, **spec):
        self.api, self.base = api, f"{API}/namespaces/{namespace}"
        spec = {"slices": 4, "settleSeconds": 0, "leaseDurationSeconds": 120, **spec}
        self.created = api.create(f"{self.base}/rings", {"metadata": {"name": "web"}, "spec": spec})

    def try_join(self, name, **spec):
        body = {"metadata": {"name": name}, "spec": {"ring": "web", "identity": name, **spec}}
        return self.api.post(f"{self.base}/members", json=body)

    def join(self, name, **spec):
        reply = self.try_join(name, **spec)
        assert reply.status_code == 201, reply.text
        return reply.json()

    def heartbeat(self, member, api=None, **spec):
        reference = {key: member["metadata"][key] for key in ("name", "uid")}
        return (api or self.api).post(f"{self.base}/heartbeats", json={"spec": {"member": reference, **spec}})

    def slices(self, selector):
        return self.api.read(f"{self.base}/virtualnodeslices", fieldSelector=selector)["items"]

    def wait_for(self, count, selector):
        wait_for(lambda: len(self.slices(selector)) == count, f"{count} slices with {selector}")
        return self.slices(selector)

    def table(self, plural):
        accept = {"Accept": "application/json;as=Table;g=meta.k8s.io;v=v1"}
        table = self.api.get(f"{self.base}/{plural}", headers=accept).json()
        names = [column["name"] for column in table["columnDefinitions"]]
        return [dict(zip(names, row["cells"], strict=True)) for row in table["rows"]]


def reports(slices):
    return [{"slice": vslice["metadata"]["name"], "epoch": vslice["status"]["epoch"]} for vslice in slices]
