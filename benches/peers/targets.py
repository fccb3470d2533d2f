"""The speed that stepkeep aims for, and whether a run reached it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from statistics import mean, median

from . import contenders as c
from .contenders import Contender
from .results import (
    Figure,
    Results,
    Trial,
    bare_read,
    blocked,
    blocked_but_last,
    cold_resume,
    each_commit,
    written,
)
from .workloads import KIB, MIB, in_units

_MODES = {"blocking": c.STEPKEEP, "background": c.STEPKEEP_BACKGROUND}
_NOT_READ_BACK = 64 * KIB
"""Allows for the memory limits in `/proc` and `/sys`."""


@dataclass(frozen=True)
class Row:
    measure: str
    target: str
    reached: str = ""
    met: bool | None = None
    """`None` if the run left out something that the row needs."""


def rows(results: Results) -> list[Row]:
    return [*_speed(results), *_growth(results), *_bytes(results), *_memory(results)]


def _speed(results: Results) -> Iterator[Row]:
    def less(measure: str, pair: _Pair, times: float) -> Row:
        ratios = pair.ratios(results)
        target = f"{times:g}× less than {pair.name}"
        if ratios is None:
            return Row(measure, target)
        return Row(measure, target, _spread([1 / r for r in ratios]), 1 / ratios[0] >= times)

    def within(measure: str, pair: _Pair, times: float) -> Row:
        ratios = pair.ratios(results)
        target = f"at most {times:g}× {pair.name}"
        if ratios is None:
            return Row(measure, target)
        return Row(measure, target, _spread(ratios), ratios[0] <= times)

    def large(ours: Contender, other: Contender, figure: Figure = each_commit) -> _Pair:
        return _Pair("large", ours, other, other.label, figure)

    ours, measure = c.STEPKEEP_BORROWING, "Large, borrowing: time blocked"
    yield within(measure, large(ours, c.COPY_FLOOR), 0.1)
    for peer in (c.ORBAX_ASYNC_TUNED, c.DCP_ASYNC_TUNED):
        yield less(measure, large(ours, peer), 20)
    ours, measure = c.STEPKEEP, "Large, blocking: time blocked (either target)"
    yield less(measure, large(ours, c.HAND_ROLLED), 2)
    yield within(measure, large(ours, c.DURABLE_FLOOR), 1.1)
    measure, pair = "Large, cold resume, verified", large(ours, c.HAND_ROLLED, cold_resume)
    yield less(measure, pair, 1.2)
    yield within(measure, replace(pair, name="a bare read", other_figure=bare_read), 1.2)

    ours, measure = c.STEPKEEP, "Dense, blocking: time blocked"
    yield less(measure, _Pair("dense", ours, c.GPTQMODEL, "GPTQModel"), 16)
    yield less(measure, _Pair("dense", ours, c.HAND_ROLLED, "the hand-rolled loop"), 1.5)
    yield within(measure, _Pair("dense", ours, c.DURABLE_FLOOR, "the durable floor"), 1.1)

    ours = c.STEPKEEP_BACKGROUND
    for note, figure in (("", blocked), (", without the last commit", blocked_but_last)):
        measure = f"Dense, background: time blocked{note}"
        for kind, peers in (("", c.ASYNC_PEERS), (" with default staging", c.DEFAULT_ASYNC_PEERS)):
            # A peer that did not run sorts first, and so leaves the row without a figure.
            _, label, best = min(
                (results.median("dense", peer, figure) or 0, peer.label, peer) for peer in peers
            )
            name = f"the best async peer{kind} ({label})"
            yield less(measure, _Pair("dense", ours, best, name, figure), 12)
        yield within(measure, _Pair("dense", ours, c.COPY_FLOOR, "the copy floor", figure), 1.5)

    measure = "Four times the staging budget, background"
    yield within(measure, _Pair("over-budget", ours, c.STEPKEEP, "blocking"), 1)

    ours, measure = c.STEPKEEP, "Experts, blocking"
    yield less(measure, _Pair("experts", ours, c.GPTQMODEL, "GPTQModel"), 35)
    yield within(measure, _Pair("experts", ours, c.HAND_ROLLED, "a hand-rolled file per step"), 1)

    resume = _Pair("dense", ours, c.GPTQMODEL, "GPTQModel", lambda trial: trial.resume_s)
    yield less("Resume of Dense, verified, warm cache", resume, 4)

    for mode, plain, mirrored in zip(_MODES, c.PAUSING[::2], c.PAUSING[1::2], strict=True):
        for note, figure in (("", blocked), (", without the last commit", blocked_but_last)):
            measure = f"Dense with a mirror, {mode}: time blocked{note}"
            yield within(measure, _Pair("mirror", mirrored, plain, "without one", figure), 1.1)


@dataclass(frozen=True)
class _Pair:
    section: str
    ours: Contender
    other: Contender
    name: str
    figure: Figure = blocked
    other_figure: Figure | None = None

    def ratios(self, results: Results) -> list[float] | None:
        """Ours over the other's: of the medians, and then within each round."""
        both = (self.ours, self.figure), (self.other, self.other_figure or self.figure)
        ours, other = (results.median(self.section, *each) for each in both)
        if ours is None or other is None:
            return None
        rounds = (results.rounds(self.section, *each) for each in both)
        return [ours / other, *(a / b for a, b in zip(*rounds, strict=False))]


def _spread(ratios: list[float]) -> str:
    overall, *rounds = ratios
    spread = f" (rounds: {min(rounds):.2f} to {max(rounds):.2f})" if len(rounds) > 1 else ""
    return f"{overall:.2f}×{spread}"


def _at_most(measure: str, value: float | None, limit: float, show: Callable[[float], str]) -> Row:
    target = f"at most {show(limit)}"
    if value is None:
        return Row(measure, target)
    return Row(measure, target, show(value), value <= limit)


def _growth(results: Results) -> Iterator[Row]:
    def growth(commits: list[float]) -> float:
        tenth = round(len(commits) / 10)
        return mean(commits[-tenth:]) / mean(commits[:tenth])

    cases: list[tuple[str, Contender, Figure]] = [
        ("blocking", c.STEPKEEP, lambda trial: growth(trial.blocked_s)),
        ("background", c.STEPKEEP_BACKGROUND, lambda trial: growth(trial.blocked_s)),
        (
            "background, without the last commit",
            c.STEPKEEP_BACKGROUND,
            lambda trial: growth(trial.blocked_s[:-1]),
        ),
    ]
    for title, section in (("Dense", "dense-long"), ("Experts", "experts-long")):
        for mode, ours, figure in cases:
            measure = f"{title}, ten times the steps, {mode}: last tenth over first"
            rounds = results.rounds(section, ours, figure)
            if not rounds:
                yield Row(measure, "at most 1.3×")
                continue
            ratio = median(rounds)
            yield Row(measure, "at most 1.3×", _spread([ratio, *rounds]), ratio <= 1.3)


def _worst(results: Results, section: str, figure: Figure) -> float | None:
    """Over both modes."""
    values = (results.median(section, ours, figure) for ours in _MODES.values())
    return max((value for value in values if value is not None), default=None)


def _bytes(results: Results) -> Iterator[Row]:
    percent = "{:.2%}".format
    for title, section in (("Dense", "dense"), ("Experts", "experts")):
        excess = _worst(results, section, written)
        if excess is not None:
            workload = results.sections[section].workload
            excess = excess / (workload.steps * workload.step_bytes) - 1
        yield _at_most(f"{title}: written beyond the new data", excess, 0.02, percent)
        # The count of bytes read cannot tell the sampler's `/proc` from the root.
        read = results.median(section, c.STEPKEEP_UNWATCHED, lambda trial: trial.read_bytes)
        yield _at_most(f"{title}: read, with watching off", read, _NOT_READ_BACK, in_units)

    def excess_upload(trial: Trial) -> float:
        return (
            max(trial.uploaded_bytes or 0, trial.received_bytes or 0) / (trial.reported_bytes or 1)
            - 1
        )

    uploads = results.median("mirror", c.PAUSING[1], excess_upload)
    yield _at_most("Dense with a mirror: uploaded beyond what was written", uploads, 0.01, percent)

    def rewritten(trial: Trial) -> float:
        state_bytes = results.sections["unchanged"].workload.state_bytes
        return max((trial.written_bytes or [])[1:]) / state_bytes

    measure = "A continuation that did not change: written, of its size"
    yield _at_most(measure, _worst(results, "unchanged", rewritten), 0.01, percent)


def _memory(results: Results) -> Iterator[Row]:
    def extra(trial: Trial) -> int | None:
        return trial.extra_memory_bytes

    for name in ("dense", "experts", "over-budget", "dense-long", "experts-long"):
        if (section := results.sections.get(name)) is None:
            continue
        new = section.workload.step_bytes
        for mode, ours in _MODES.items():
            staged = min(new, section.workload.staging_bytes or new) if ours.background else 0
            measure = f"{section.title}, {mode}: extra memory"
            yield _at_most(measure, results.median(name, ours, extra), staged + 32 * MIB, in_units)
    if (large := results.sections.get("large")) is not None:
        used = results.median("large", c.STEPKEEP_BORROWING, extra)
        limit = large.workload.state_bytes
        yield _at_most("Large, borrowing: extra memory", used, limit / 20, in_units)
    measure = "A large file artifact: extra memory"
    yield _at_most(measure, _worst(results, "large-file", extra), 64 * MIB, in_units)
