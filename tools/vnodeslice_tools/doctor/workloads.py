"""Checks that the server's and etcd's pods are ready and up to date, and that the renewal Job works."""

from collections.abc import Iterator
from datetime import datetime, timedelta

from vnodeslice_tools import shipped
from vnodeslice_tools.doctor.check_results import RUNBOOKS, CheckResult, failed, ok, or_ok, warning
from vnodeslice_tools.doctor.facts import Facts, Unknown, known
from vnodeslice_tools.installation import pod_problems, rollouts
from vnodeslice_tools.shipped import Manifest, condition

_JOB_OVERDUE = timedelta(minutes=10)


def pods(facts: Facts) -> Iterator[CheckResult]:
    deployment, etcd = known(facts.deployment), known(facts.stateful_set)
    if deployment is None:
        missing = f"there is no Deployment {facts.namespace}/{shipped.NAME}"
        if facts.request_failure is None:
            raise Unknown(f"{missing}, so the server must be deployed in another way")
        yield failed(missing, "Run `vnodeslice install`, or start the server if you deploy it yourself.")
        return
    needs = [(deployment, "server", 1, 2)]
    if etcd:
        members = [a for a in shipped.container(etcd).get("args", ()) if a.startswith("--initial-cluster=")]
        size = members[-1].count(",") + 1 if members else etcd["spec"]["replicas"]
        needs.append((etcd, "etcd", size // 2 + 1, size))
    problems, counts = [], []
    for workload, component, minimum, recommended in needs:
        ready, wanted = workload.get("status", {}).get("readyReplicas", 0), workload["spec"]["replicas"]
        counts.append(f"{ready} of {wanted} {component} pods are ready")
        own = [
            pod
            for pod in _pods(facts)
            if pod["metadata"]["labels"].get("app.kubernetes.io/component") == component
        ]
        details = list(_unfinished_rollout(workload, component))
        if workload is etcd and wanted != recommended:
            details.append(f"etcd was installed with {recommended}")
            remedy = f'See "etcd has the wrong number of pods" in {RUNBOOKS}.'
        elif workload is etcd and (blocking := rollouts.blocking_pods(workload, own)):
            remedy = rollouts.advice(blocking)
        elif details or ready < wanted:
            selector = f"-n {facts.namespace} -l app.kubernetes.io/component={component}"
            remedy = f"See `kubectl describe pods {selector}` and `kubectl logs --previous {selector}`."
            if details:
                remedy += " If the rollout is stuck, correct the upgrade or roll it back."
        elif wanted < recommended:
            remedy = f"Scale {workload['metadata']['name']} to {recommended} replicas."
        else:
            continue
        if failure := condition(workload, "ReplicaFailure"):
            details.append(failure.get("message", ""))
        message = "; ".join([counts[-1], *details, *_reasons(own)])
        problems.append((failed if ready < minimum else warning)(message, remedy))
    yield from or_ok(problems, "; ".join(counts))


def renewal(facts: Facts) -> Iterator[CheckResult]:
    """Say nothing without the CronJob, since cert-manager or the operator then renews the certificates."""
    cron_job = known(facts.cron_job)
    if cron_job is None:
        return
    name, where = cron_job["metadata"]["name"], f"-n {facts.namespace}"
    image = shipped.container(cron_job["spec"]["jobTemplate"])["image"]
    if cron_job["spec"].get("suspend"):
        yield warning(f"the CronJob {name} is suspended", "Unset its spec.suspend.")
        return
    if image in map(pod_problems.unpulled_image, _pods(facts)):
        yield warning(
            f"the CronJob {name} has the image {image}, which cannot be pulled",
            "Correct the upgrade or roll it back.",
        )
        return
    runs = [job for job in known(facts.jobs) if rollouts.is_owned(job, cron_job)]
    if not runs:
        yield ok(f"the CronJob {name} has no Job yet")
        return
    job = max(runs, key=lambda each: each["metadata"]["creationTimestamp"])
    subject = f"the last renewal Job, {job['metadata']['name']},"
    reasons = _reasons([pod for pod in _pods(facts) if rollouts.is_owned(pod, job)])
    age = facts.now - datetime.fromisoformat(job["metadata"]["creationTimestamp"])
    remedy = (
        f"See `kubectl describe pods {where} -l job-name={job['metadata']['name']}`, correct the cause, and "
        f"run `kubectl create job {where} renew-$RANDOM --from=cronjob/{name}`."
    )
    if condition(job, "Complete").get("status") == "True":
        yield ok(f"{subject} succeeded")
    elif (failure := condition(job, "Failed")).get("status") == "True":
        yield warning(f"{subject} failed: {failure.get('message', '')}", remedy)
    elif reasons or job["status"].get("failed") or age > _JOB_OVERDUE:
        yield warning("; ".join([f"{subject} is stuck or retrying", *reasons]), remedy)
    else:
        yield ok(f"{subject} is running")


def _unfinished_rollout(workload: Manifest, component: str) -> Iterator[str]:
    status = workload.get("status", {})
    total, updated = status.get("replicas", 0), status.get("updatedReplicas", 0)
    if updated < total:
        yield f"the {component} rollout is unfinished, with {updated} of {total} pods up to date"


def _pods(facts: Facts) -> list[Manifest]:
    return [] if isinstance(facts.pods, Unknown) else facts.pods


def _reasons(own: list[Manifest]) -> list[str]:
    return pod_problems.without_repeats(reason for pod in own for reason in pod_problems.in_status(pod))
