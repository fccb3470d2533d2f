"""The roots and the runs of a script's jobs."""

import difflib
import importlib
import inspect
import os
import random
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import stepkeep

from .host import Host
from .identity import data_digest
from .seeds import seeds, torch_seed

SET_BY_PLUGINS = ("steps", "adapter", "rng", "replay", "reshard", "per_rank")
_STOP_SIGNALS = ("INT", "TERM")

_awaiting_job: set[str] = set()
"""The roots whose generators this process has restored, with no job since."""


def check_keywords(keywords: Mapping[str, Any], set_elsewhere: Collection[str]) -> None:
    """Refuses now, and not after the model has loaded, what `Run` would refuse later."""
    accepted = inspect.signature(stepkeep.Run).parameters.keys() - {"root", *set_elsewhere}
    if refused := sorted(keywords.keys() - accepted):
        close = difflib.get_close_matches(refused[0], accepted, n=1, cutoff=0.8)
        advice = f"did you mean {close[0]!r}?" if close else f"it takes {sorted(accepted)}"
        raise stepkeep.Invalid(f"install does not take {refused}; {advice}")
    # Nothing is opened until a run is entered.
    stepkeep.Run("unused", **keywords)


def absolute(root: str | os.PathLike[str]) -> str:
    """Fixes a root now, since the script may change its folder before a job begins."""
    # Refuses what is no path. A URL stays as it is, for the first run to refuse.
    stepkeep.Run(root)
    name = os.fsdecode(root)
    return name if "://" in name else os.path.abspath(os.path.expanduser(name))


def _announcing(root: str, listener: Any) -> Callable[[stepkeep.Event], None]:
    """A script has no `Run` to look at, so its log is the only sign that it is being saved."""

    def on_event(event: stepkeep.Event) -> None:
        if os.environ.get("RANK", "0") == "0":
            if event.name == "checkpoint_prepare":
                print(f"stepkeep: keeping checkpoints in {root}", file=sys.stderr)
            elif event.name == "checkpoint_restore_complete":
                print(f"stepkeep: {event.message}", file=sys.stderr)
        if callable(listener):
            listener(event)

    return on_event


class Jobs:
    """What one `install` sets up. Make it after the seams are found, since it writes to the root.

    It also gives the global generators the states that they had here in the first attempt, so
    that an unseeded script draws the same calibration rows again.
    """

    def __init__(
        self,
        host: Host,
        root: str | os.PathLike[str],
        *,
        allow_unknown: bool = False,
        **run_keywords: Any,
    ) -> None:
        check_keywords(run_keywords, SET_BY_PLUGINS)
        if not isinstance(allow_unknown, bool):
            raise stepkeep.Invalid(f"allow_unknown must be True or False, not {allow_unknown!r}")
        if not (host.is_known or allow_unknown):
            why = f"version {host.version} is untested, and allow_unknown=True would try it anyway"
            raise host.refusal(why)
        self._root = absolute(root)
        self._host, self._allows_unknown, self._keywords = host, allow_unknown, run_keywords
        self._number = 1
        self._unfinished: tuple[object, BaseException] | None = None
        """If the job at `_number` began and did not finish: its identity, and what ended it."""
        if self._root not in _awaiting_job:
            # A script whose seed was changed keeps its new one.
            self._repeat_draws("".join(f"-{name}-{seed}" for name, seed in seeds().items()))
            _awaiting_job.add(self._root)

    def refuse_unknown(self, things: Iterable[str]) -> None:
        """Refuses a job that uses any of `things`, such as "the modifier REAPModifier"."""
        if (named := list(dict.fromkeys(things))) and not self._allows_unknown:
            raise stepkeep.Invalid(
                f"stepkeep does not know all the state of {', '.join(named)}, so a resume might "
                "give a different model; leave that out, or try it anyway with "
                "install(..., allow_unknown=True) or --allow-unknown"
            )

    @contextmanager
    def run(
        self, steps: stepkeep.Steps | None, identity: Mapping[str, Any], **defaults: Any
    ) -> Iterator[stepkeep.Run]:
        """Enters the next job's run, which SIGTERM and Ctrl-C stop.

        The first job has the root itself, and later ones `job-2`, `job-3` and so on below it. A job
        that is called again after an error keeps its root. `identity` gains the host's version and
        the script's seed. `defaults` are keywords of `Run`, such as `group` and `adapter`; those
        that were given to `install` win.
        """
        _awaiting_job.discard(self._root)
        if self._unfinished is not None and self._unfinished[0] != identity:
            if isinstance(self._unfinished[1], stepkeep.Stopped):
                # A script that catches every error must not start its next job after a SIGTERM.
                raise self._unfinished[1]
            self._number += 1
        self._unfinished = None
        keywords: dict[str, Any] = {"stop_signals": _STOP_SIGNALS, **defaults, **self._keywords}
        whole = {**identity, self._host.distribution: self._host.version, "seed": torch_seed()}
        if (own := keywords.pop("identity", None)) is not None:
            whole["script"] = own
        root = self._root
        if self._number > 1:
            root, keywords["mirror"] = self._below(f"job-{self._number}")
            if keywords.get("resume") == "required":
                keywords["resume"] = "auto"
        keywords["on_event"] = _announcing(root, keywords.get("on_event"))
        try:
            with stepkeep.Run(root, steps, whole, **keywords) as run:
                yield run
        except stepkeep.Mismatch as error:
            if {"data", "batches"} & error.differences.keys():
                error.add_note(
                    "The calibration data differs from the checkpoint's. If the script draws its "
                    "rows at random, call install before that, and seed any generator that the "
                    "script makes itself."
                )
            if os.path.isdir(later := self._below(f"job-{self._number + 1}")[0]):
                error.add_note(
                    f"A script's jobs get their roots in turn, and the next one has {later}. If "
                    "the script leaves out a finished job, call that job too: it repeats no layer."
                )
            raise
        except stepkeep.Stopped as stop:
            self._unfinished = identity, stepkeep.Stopped(stop.cursor, stop.reason)
            raise
        except BaseException:
            # Not the error itself, whose traceback would keep the model alive.
            self._unfinished = identity, Exception()
            raise
        self._number += 1

    def repeat_torch_draws(self, identity: Mapping[str, Any]) -> None:
        """Within `run`: gives torch's generator the state with which this job first began.

        A data loader then shuffles as it did, even if the script drew more or less before the job,
        as one does that caches its rows or tries again after an error. The other generators stay
        as they are, since a new seed for one of them would be undone without a word.
        """
        numpy_random = importlib.import_module("numpy.random")
        states = random.getstate(), numpy_random.get_state(legacy=False)
        self._repeat_draws(f"-job-{self._number}-{data_digest([identity, torch_seed()])[:16]}")
        random.setstate(states[0])
        numpy_random.set_state(states[1])

    def _repeat_draws(self, suffix: str) -> None:
        """A run of one empty step saves the generators, and restores them ever after."""
        root, mirror = self._below(f"generators/process-{os.environ.get('RANK', '0')}{suffix}")
        with stepkeep.Run(root, 1, mirror=mirror, devices={}, deadline=None, watch=False) as run:
            for step in run:
                step.skip()

    def _below(self, name: str) -> tuple[str, str | Path | None]:
        """A root below the first, and its mirror."""
        mirror = self._keywords.get("mirror")
        if isinstance(mirror, os.PathLike):
            return os.path.join(self._root, name), Path(mirror, name)
        return os.path.join(self._root, name), mirror and f"{mirror.rstrip('/')}/{name}"
