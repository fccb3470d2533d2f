"""The results as markdown."""

from collections.abc import Iterable, Sequence

from . import targets
from .results import (
    Figure,
    Results,
    bare_read,
    blocked,
    blocked_but_last,
    cold_resume,
    each_commit,
    each_until_written,
    written,
)
from .sections import Section
from .workloads import MIB

_NOTES = """\
Each figure is the median of the rounds. *Blocked* is the time that the loop spends in commits.
Data is made off the clock, and so is the wait for a background commit, as if the next step
outlasted it; *until written* adds that wait. stepkeep's last commit always blocks and closes
the run, while the async peers' last commit is waited for off the clock, so the background modes
also have a figure without it. With a mirror, that commit also waits for its own upload.
*Memory* is the peak of resident memory above the start. For torch and Orbax it includes the
earlier artifacts, which they need at every commit. The targets for bytes and for the large file
take the worse of stepkeep's two modes."""

_TIMES: list[tuple[str, Figure, float, int]] = [
    ("blocked, s", blocked, 1, 3),
    ("without the last commit, s", blocked_but_last, 1, 3),
    ("until written, s", lambda trial: sum(trial.durable_s or []) or None, 1, 2),
    ("a commit blocks, s", each_commit, 1, 3),
    ("a commit until written, s", each_until_written, 1, 2),
    ("first commit, ms", lambda trial: trial.blocked_s[0], 1e-3, 1),
    ("last, ms", lambda trial: trial.blocked_s[-1], 1e-3, 1),
    ("open and close, ms", lambda trial: trial.open_and_close_s, 1e-3, 0),
    ("first resume, s", lambda trial: trial.first_resume_s, 1, 3),
    ("warm resume, s", lambda trial: trial.resume_s, 1, 3),
    ("cold resume, s", cold_resume, 1, 2),
    ("bare read, s", bare_read, 1, 2),
]
"""Columns: the heading, the figure, its unit and its decimals."""
_BYTES: list[tuple[str, Figure, float, int]] = [
    ("written, MiB", written, MIB, 1),
    ("by its events, MiB", lambda trial: trial.reported_bytes, MIB, 1),
    ("uploaded, MiB", lambda trial: trial.uploaded_bytes, MIB, 1),
    ("received by the server, MiB", lambda trial: trial.received_bytes, MIB, 1),
    ("read, MiB", lambda trial: trial.read_bytes, MIB, 2),
    ("fetched from the disk, MiB", lambda trial: trial.fetched_bytes, MIB, 2),
    ("kept, MiB", lambda trial: trial.kept_bytes, MIB, 1),
    ("memory, MiB", lambda trial: trial.extra_memory_bytes, MIB, 1),
]


def markdown(results: Results) -> str:
    parts = ["# stepkeep beside its peers", _table(["", ""], results.setting.items())]
    if results.scale != 1:
        parts.append(f"**The sizes are scaled by {results.scale:g}, so the targets do not apply.**")
    if results.failures:
        parts.append(f"**These trials failed:** {'; '.join(results.failures)}.")
    parts += [_NOTES, "## Contenders", _contenders(results)]
    for section in results.sections.values():
        if section.name in results.trials:
            parts += [f"## {section.title}", str(section.workload)]
            parts += [_figures(results, section, _TIMES), _figures(results, section, _BYTES)]
    parts += ["## Targets", _targets(results)]
    return "\n\n".join(filter(None, parts)) + "\n"


def _contenders(results: Results) -> str:
    everyone = [each for section in results.sections.values() for each in section.contenders]
    rows = dict.fromkeys((each.label, each.checksums, each.fsyncs) for each in everyone)
    return _table(["", "checksums", "fsyncs"], rows)


def _figures(
    results: Results, section: Section, columns: list[tuple[str, Figure, float, int]]
) -> str:
    """The slowest contender first. Rows and columns with no figure are left out."""
    slowest_first = sorted(
        section.contenders, key=lambda each: -(results.median(section.name, each, blocked) or 0)
    )
    cells: dict[str, dict[str, str]] = {}
    for contender in slowest_first:
        for heading, figure, unit, decimals in columns:
            if (value := results.median(section.name, contender, figure)) is not None:
                cells.setdefault(contender.label, {})[heading] = f"{value / unit:,.{decimals}f}"
    headings = [name for name, *_ in columns if any(name in row for row in cells.values())]
    rows = [[label, *(row.get(name, "") for name in headings)] for label, row in cells.items()]
    return _table(["", *headings], rows) if rows else ""


def _targets(results: Results) -> str:
    rows = targets.rows(results)
    measured = [
        (row.measure, row.target, row.reached, "yes" if row.met else "**no**")
        for row in rows
        if row.met is not None
    ]
    table = _table(["measure", "target", "reached", "met?"], measured)
    return table if len(measured) == len(rows) else f"{table}\n\nThis run left out some targets."


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (headings, *rows)]
    lines.insert(1, "|---" * len(headings) + "|")
    return "\n".join(lines)
