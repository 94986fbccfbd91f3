"""What a run saves as results.json. Times are in seconds."""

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
    """None if the phase gave no occasion to measure it."""
    objective: float | None
    samples: int = 0
    of: str = ""
    """Which kind of call was the slowest."""

    @property
    def missed(self) -> bool:
        return self.value is not None and self.objective is not None and self.value > self.objective


class ProcessUsage(Struct, frozen=True, rename="camel"):
    """Of one process. 1.0 is one core."""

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
    """Whether all came to rest in the end, with every slice open and any restarted replica back."""
    indicators: dict[str, Indicator]
    distributions: dict[str, Distribution]
    failed_attempts: dict[str, int]
    processes: dict[str, ProcessUsage]
    machine_cores_holding: float | None
    """All that ran on the generator's machine."""
    loop_lag_at_most: float | None
    """The bound of the highest bucket that the replicas' event loop lag reached."""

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
    """A miss after the first step of a raised phase is the limit that it was looking for."""
    first_steps = {phase.name: phase for phase in reversed(phases)}
    return not any(phase.misses for phase in first_steps.values())


def bottleneck(phase: PhaseResult, cores: int) -> str:
    """The busiest process, and whether the machine had any CPU to spare."""
    if not phase.processes:
        return ""
    name, usage = max(phase.processes.items(), key=lambda item: item[1].cores_holding)
    text = f"{name} at {usage.cores_holding:.2f} cores"
    if phase.machine_cores_holding is not None:
        text += f"; the machine at {phase.machine_cores_holding:.2f} of {cores}"
    return text
