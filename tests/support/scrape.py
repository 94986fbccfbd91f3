"""Scrapes and parses the metrics of a replica."""

from prometheus_client.parser import text_string_to_metric_families

from tests.support.api import Api


class Scrape:
    def __init__(self, text):
        self.samples = [each for family in text_string_to_metric_families(text) for each in family.samples]

    @classmethod
    def of(cls, sandbox, replica):
        with Api(sandbox, replica) as api:
            reply = api.get("/metrics")
        assert reply.status_code == 200, reply.text
        return cls(reply.text)

    def sum(self, name, **labels):
        """Add up the series of this name that have these labels."""
        return sum(s.value for s in self.samples if s.name == name and labels.items() <= s.labels.items())
