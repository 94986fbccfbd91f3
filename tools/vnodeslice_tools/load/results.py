"""The format of results.json. Times are in seconds."""

from msgspec import Struct

from vnodeslice_tools.load.scenario import DesiredState, title

FORMAT = 1
FILE = "results.json"


class Distribution(Struct, frozen=True):
    count: int
    median: float
    p99: float
    max: float


class Indicator(Struct, frozen=True):
    value: float | None
    """This is None if the phase produced no samples."""
    objective: float | None
    samples: int = 0
    of: str = ""
    """The verb and resource of the slowest kind of request."""

    @property
    def missed(self) -> bool:
        return self.value is not None and self.objective is not None and self.value > self.objective


class ProcessUsage(Struct, frozen=True, rename="camel"):
    """The CPU and memory that one process used. A value of 1.0 means one full core."""

    cores_reaching: float
    cores_holding: float
    peak_bytes: int


class PhaseResult(Struct, frozen=True, kw_only=True, rename="camel"):
    name: str
    state: DesiredState
    raised: str = ""
    against: str = ""
    seconds: float
    settled: bool
    """Whether the phase ended with nothing in progress, every slice open and any restarted replica up."""
    indicators: dict[str, Indicator]
    distributions: dict[str, Distribution]
    failed_attempts: dict[str, int]
    processes: dict[str, ProcessUsage]
    machine_cores_holding: float | None
    """The CPU used by everything on the load generator's machine."""
    members: int = 0
    """How many members were registered at the end of the hold."""
    offered_members: int = 0
    """How many had tried to join by then."""
    connections: dict[str, int] = {}
    """How many connections each replica had at the end."""
    loop_lag_at_most: float | None
    """The upper bound of the highest histogram bucket that the replicas' event loop lag reached."""

    @property
    def misses(self) -> list[str]:
        missed = [name for name, indicator in self.indicators.items() if indicator.missed]
        return missed if self.settled else [*missed, "unsettled"]

    def value_of(self, field: str) -> float:
        return self.state.value_of(field)

    @property
    def title(self) -> str:
        return title(self.name, self.state, self.raised)


class RunResult(Struct, frozen=True, kw_only=True, rename="camel"):
    format: int = FORMAT
    scenario: str
    started: str
    version: str
    route: str
    cores: int
    machine: str
    complete: bool = False
    passed: bool = False
    phases: list[PhaseResult]


def passed(phases: list[PhaseResult]) -> bool:
    """A raised phase searches for a limit, so it fails the run only if its first step misses."""
    first_steps = {phase.name: phase for phase in reversed(phases)}
    return not any(phase.misses for phase in first_steps.values())


def bottleneck(phase: PhaseResult, cores: int) -> str:
    """Describe the busiest process, and how much of the machine's CPU was in use."""
    if not phase.processes:
        return ""
    name, usage = max(phase.processes.items(), key=lambda item: item[1].cores_holding)
    text = f"{name} at {usage.cores_holding:.2f} cores"
    if phase.machine_cores_holding is not None:
        text += f"; the machine at {phase.machine_cores_holding:.2f} of {cores}"
    return text
