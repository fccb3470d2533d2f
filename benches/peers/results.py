"""All that a run measured, and its JSON."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median
from typing import Self, TypeAlias

from .contenders import Contender
from .sections import Section
from .workloads import Workload


@dataclass(frozen=True, kw_only=True)
class Trial:
    """One contender's run of one workload. Lists have an entry a step. A floor has only times."""

    blocked_s: list[float]
    durable_s: list[float] | None = None
    """From the start of a commit until it is written."""
    open_and_close_s: float | None = None
    first_resume_s: float | None = None
    """What was written by direct I/O is not in the cache then."""
    resume_s: float | None = None
    cold_resume_s: dict[str, float] = field(default_factory=dict)
    """By reader."""
    written_bytes: list[int] | None = None
    reported_bytes: int | None = None
    uploaded_bytes: int | None = None
    received_bytes: int | None = None
    """The size of the server's volumes, to which it only appends."""
    read_bytes: int | None = None
    """Through read calls, so a mapping is not counted."""
    fetched_bytes: int | None = None
    """From the disk, by any means, the file system's own records included."""
    kept_bytes: int | None = None
    extra_memory_bytes: int | None = None


Figure: TypeAlias = Callable[[Trial], float | None]


def blocked(trial: Trial) -> float:
    return sum(trial.blocked_s)


def blocked_but_last(trial: Trial) -> float:
    return sum(trial.blocked_s[:-1])


def each_commit(trial: Trial) -> float:
    """The median of the time blocked, without the last commit."""
    return median(trial.blocked_s[:-1])


def each_until_written(trial: Trial) -> float | None:
    return None if trial.durable_s is None else median(trial.durable_s[:-1])


def cold_resume(trial: Trial) -> float | None:
    """By the contender's own reader."""
    return next(iter(trial.cold_resume_s.values()), None)


def bare_read(trial: Trial) -> float | None:
    return trial.cold_resume_s.get("bare")


def written(trial: Trial) -> int | None:
    return None if trial.written_bytes is None else sum(trial.written_bytes)


@dataclass(kw_only=True)
class Results:
    setting: dict[str, str]
    """The command, the hardware and the versions."""
    scale: float
    sections: dict[str, Section]
    trials: dict[str, dict[str, list[Trial]]] = field(default_factory=dict)
    """By section, contender and round."""
    failures: list[str] = field(default_factory=list)

    def add(self, section: str, contender: str, trial: Trial) -> None:
        self.trials.setdefault(section, {}).setdefault(contender, []).append(trial)

    def rounds(self, section: str, contender: Contender, figure: Figure) -> list[float]:
        trials = self.trials.get(section, {}).get(contender.name, [])
        return [value for value in map(figure, trials) if value is not None]

    def median(self, section: str, contender: Contender, figure: Figure) -> float | None:
        values = self.rounds(section, contender, figure)
        return median(values) if values else None

    def save(self, path: Path) -> None:
        temporary = path.with_suffix(".tmp")
        temporary.write_text(json.dumps(asdict(self)) + "\n")
        temporary.replace(path)

    @classmethod
    def load(cls, path: Path) -> Self:
        fields = json.loads(path.read_text())
        for name, section in fields["sections"].items():
            section["workload"] = Workload(**section["workload"])
            section["contenders"] = tuple(Contender(**each) for each in section["contenders"])
            fields["sections"][name] = Section(**section)
        for by_contender in fields["trials"].values():
            for name, trials in by_contender.items():
                by_contender[name] = [Trial(**trial) for trial in trials]
        return cls(**fields)
