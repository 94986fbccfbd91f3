"""Serves /livez, /readyz and /healthz, in kube-apiserver's format."""

from collections.abc import Callable, Mapping
from functools import partial

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

Checks = Mapping[str, Callable[[], bool]]


def health_routes(live: Checks, ready: Checks) -> list[Route]:
    """Liveness does not check etcd, because restarting this process would not fix etcd."""
    probes = {"livez": live, "healthz": {**live, **ready}, "readyz": {**live, **ready}}
    routes = [Route(f"/{probe}", partial(_report, probe, checks)) for probe, checks in probes.items()]
    for probe, checks in probes.items():
        routes += [
            Route(f"/{probe}/{name}", partial(_report, probe, {name: checks[name]})) for name in checks
        ]
    return routes


async def _report(probe: str, checks: Checks, request: Request) -> Response:
    excluded = request.query_params.getlist("exclude")
    lines, healthy = [], True
    for name, check in checks.items():
        if name in excluded:
            lines.append(f"[+]{name} excluded: ok")
        elif check():
            lines.append(f"[+]{name} ok")
        else:
            lines.append(f"[-]{name} failed: reason withheld")
            healthy = False
    if healthy and "verbose" not in request.query_params:
        return PlainTextResponse("ok")
    lines.append(f"{probe} check {'passed' if healthy else 'failed'}\n")
    return PlainTextResponse("\n".join(lines), 200 if healthy else 500)
