"""Which contenders run which workload, and in what order."""

from dataclasses import dataclass, replace

from . import contenders as c
from . import workloads as w


@dataclass(frozen=True)
class Section:
    name: str
    title: str
    workload: w.Workload
    contenders: tuple[c.Contender, ...]
    """The disk drifts, so those whose ratio is tight are neighbours."""
    times_resume: bool = False
    times_cold_resume: bool = False
    once: bool = False
    """For a section that counts bytes, which do not drift."""


_OURS = (c.STEPKEEP, c.STEPKEEP_BACKGROUND)
_DENSE = (
    *(c.HAND_ROLLED, c.STEPKEEP, c.DURABLE_FLOOR, c.COPY_FLOOR, c.STEPKEEP_BACKGROUND),
    *(*c.ASYNC_PEERS, c.GPTQMODEL, c.TORCH_SAVE, c.DCP, c.ORBAX, c.STEPKEEP_UNWATCHED),
)
_EXPERTS = (c.HAND_ROLLED, *_OURS, c.GPTQMODEL, c.HAND_ROLLED_FILES, c.STEPKEEP_UNWATCHED)
_LARGE = (
    *(c.HAND_ROLLED, c.STEPKEEP, c.DURABLE_FLOOR, c.COPY_FLOOR, c.STEPKEEP_BORROWING),
    *(c.STEPKEEP_BACKGROUND, c.ORBAX_ASYNC_TUNED, c.DCP_ASYNC_TUNED),
)

SECTIONS = (
    Section("large", "Large", w.LARGE, _LARGE, times_cold_resume=True),
    Section("dense", "Dense", w.DENSE, _DENSE, times_resume=True),
    Section("experts", "Experts", w.EXPERTS, _EXPERTS),
    Section("over-budget", "Four times the staging budget", w.OVER_BUDGET, _OURS),
    Section("dense-long", "Dense, ten times the steps", w.DENSE_LONG, _OURS),
    Section("experts-long", "Experts, ten times the steps", w.EXPERTS_LONG, _OURS),
    Section("mirror", "Dense with a mirror", w.DENSE, tuple(c.PAUSING)),
    Section("unchanged", "A continuation that does not change", w.UNCHANGED, _OURS, once=True),
    Section("large-file", "A large file artifact", w.LARGE_FILE, _OURS, once=True),
)
CONTENDERS = {each.name: each for section in SECTIONS for each in section.contenders}


def select(names: set[str], scale: float) -> list[Section]:
    """Names of sections and of contenders each narrow their own kind."""
    if "tuning" in names:
        names = names - {"tuning"} | {each.name for each in c.TUNING}
    sections = names & {section.name for section in SECTIONS}
    if unknown := names - sections - CONTENDERS.keys():
        raise ValueError(f"no section or contender is named {', '.join(sorted(unknown))}")
    wanted = names - sections or set(CONTENDERS)
    chosen = [
        replace(section, workload=section.workload.scaled(scale), contenders=contenders)
        for section in SECTIONS
        if not sections or section.name in sections
        if (contenders := tuple(each for each in section.contenders if each.name in wanted))
    ]
    if not chosen:
        raise ValueError("none of these contenders runs in these sections")
    return chosen
