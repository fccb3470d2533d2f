"""`Run`: the loop that a program enters and iterates."""

import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Any, Self, SupportsFloat

from .. import _native
from .._arguments import check_functions, of_type, path_of, wrong
from .._errors import Invalid, Stopped, exit_quietly_if_uncaught, warn
from .._events import Event, in_this_context
from .._key_path import check_text
from .._steps import Row, Step, Steps, plan_of
from .._tensors.streams import Streams
from .._values.identity import encode_identity
from ..usage import Sampler
from ..workers import Board
from . import signal_handlers
from .adapter_job import Adapter, AdapterJob
from .attempt import Attempt
from .deferred import Future
from .group import Group
from .loop_job import LoopJob
from .resharding import Reshard, share_of
from .settings import settings
from .tracker import Tracker


class Run:
    """A loop that commits after its steps, and resumes from the last commit after a kill.

    Use it in a `with` block, and iterate it. Entering reserves the root for this run, and restores
    the newest generation if `steps` is given. Otherwise call `start`.

    Args:
        root: The folder for the checkpoints. It is created if need be, and `~` is expanded.
        steps: A count, or the names of the steps, or `Step`s.
        identity: A dict of all that must be the same for a resume, such as settings and versions.
        adapter: An `Adapter` that saves the job, in place of `state`, `artifacts` and `track`.
        resume: `"auto"` resumes if there is a checkpoint, `"required"` fails if there is none, and
            `"never"` fails if there is one.
        verify: `"eager"` checks all stored data before the first step. `"lazy"` checks an artifact
            when it is read, and the rest while the first step runs.
        interval: How often to commit: a count of steps, a time like `"10m"`, or `"overhead:1%"` to
            spend that share of the time on it. A stop and the last step always commit.
        keep_last: How many of the newest generations to keep; at least 2.
        keep_every: Also commits after every Nth step, and keeps those generations.
        background: Whether a commit is written while the next step runs. If not, the loop waits.
        snapshot: `"copy"` copies the state's tensors for a commit. `"borrow"` spares that copy, if
            your steps replace those tensors and never write into them.
        staging_bytes: The most memory for a commit's copies, like `"4GB"`. By default, a quarter of
            what is free, divided among the ranks on this machine.
        devices: The devices by role, such as `{"quantize": ["cuda:0"]}`. By default the visible
            GPUs are recorded once torch has initialised CUDA.
        device_check: Which devices a resume accepts: `"strict"` the same cards, `"same-model"`
            other cards of the same model, and `"any"` all, moving the state to them.
        device_map: With `device_check="any"`, where each stored device's state goes, such as
            `{"cuda:3": "cuda:0"}`. The others go by the rule in docs/how-to/devices.md.
        allow_changes: Paths of the identity that may differ on a resume, such as `["data.seed"]`,
            with `*` for one segment. `"plan"` lets the steps after the finished ones change.
        replay: Says that the loop does a step's work only `if not step.reused`. It can then go on
            from a fork that has no state, by running through the finished steps again.
        on_commit_error: `"raise"`, or `"continue"` to warn on a full disk and try again later.
        check_finite: Whether to refuse a commit whose state has NaN or infinity.
        deadline: When this attempt must have ended: a duration from entering the run (seconds, a
            `timedelta`, `"3h50m"`), a `datetime`, `None`, or `"auto"` for Slurm's time limit.
        deadline_margin: How long before the deadline to stop. By default a minute for Slurm's time
            limit, and otherwise 0.
        stop_signals: Signals that stop the run at the next boundary, such as `("TERM", "INT")`.
        watch: Whether to report phases and usage, for `stepkeep status`, `log`, `top` and `run`.
        stall_after: Warns when the loop or a worker goes this long with no `tick` and no boundary.
        mirror: Where to keep a second copy, which a resume uses if the root is lost or damaged:
            `"s3://bucket/prefix"`, the same with `gs` or `az`, or a folder. Credentials come from
            the cloud's usual environment variables.
        mirror_wait: How long a stop and the last step wait for the upload. By default, until the
            deadline, or until it has made no progress for 2 minutes.
        mirror_patience: How long the start waits for an unreachable mirror; by default 5 minutes.
        group: A `torch.distributed` process group, whose ranks then commit, stop and resume
            together, each in `root/rank-N`. Every rank must enter the run.
        reshard: Lets the job go on with another number of ranks. It is called with the old ranks'
            snapshots, this rank and the number of ranks, and returns this rank's state and
            artifacts. `split_batches` makes one.
        per_rank: Paths of the identity that depend on the number of ranks, and may differ then.
        rng: Whether the global generators of `random`, NumPy and torch are saved.
        progress: Whether to show a progress bar, if standard error is a terminal.
        on_event: Called with each `Event`, from any thread. It must not call the run's methods.

    Raises:
        Invalid: An argument is not accepted.
        Busy: On entering, if another run is using the root.
        Foreign: On entering, if the root holds something that stepkeep did not make.
        Error: On entering, those of `start`. While iterating, those of `boundary`.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        steps: Steps | None = None,
        identity: object = None,
        *,
        adapter: Adapter | None = None,
        resume: str = "auto",
        verify: str = "eager",
        interval: str | int | timedelta = "step:1",
        keep_last: int = 2,
        keep_every: int | None = None,
        background: bool = True,
        snapshot: str = "copy",
        staging_bytes: int | str | None = None,
        devices: Mapping[str, Iterable[object]] | None = None,
        device_check: str = "strict",
        device_map: Mapping[Any, object] | None = None,
        allow_changes: Iterable[str] = (),
        replay: bool = False,
        on_commit_error: str = "raise",
        check_finite: bool = False,
        deadline: str | float | timedelta | datetime | None = "auto",
        deadline_margin: str | float | timedelta | None = None,
        stop_signals: Iterable[str | int] = (),
        watch: bool = True,
        stall_after: str | float | timedelta | None = None,
        mirror: str | os.PathLike[str] | None = None,
        mirror_wait: str | float | timedelta | None = None,
        mirror_patience: str | float | timedelta | None = None,
        group: object = None,
        reshard: Reshard | None = None,
        per_rank: Iterable[str] = (),
        rng: bool = True,
        progress: bool = False,
        on_event: Callable[[Event], object] | None = None,
    ) -> None:
        root = path_of("root", root)
        checked = settings(
            root,
            resume=resume,
            verify=verify,
            interval=interval,
            keep_last=keep_last,
            keep_every=keep_every,
            background=background,
            snapshot=snapshot,
            staging_bytes=staging_bytes,
            devices=devices,
            device_check=device_check,
            device_map=device_map,
            allow_changes=allow_changes,
            replay=replay,
            reshard=reshard,
            per_rank=per_rank,
            on_commit_error=on_commit_error,
            check_finite=check_finite,
            deadline=deadline,
            deadline_margin=deadline_margin,
            watch=watch,
            stall_after=stall_after,
            mirror=mirror,
            mirror_wait=mirror_wait,
            mirror_patience=mirror_patience,
        )
        self._group = None if group is None else Group(group)
        self._attempt, self._borrows = Attempt(checked, self._group), checked.borrows
        self._moves_devices = checked.moves_devices
        weakref.finalize(self, self._attempt.abandon).atexit = False
        self._plan = None if steps is None else plan_of(steps)
        self._identity = encode_identity(identity)
        self._signals = signal_handlers.parse(stop_signals)
        # As from `verbose and print`.
        is_off = on_event is False  # type: ignore[comparison-overlap]
        self._progress, self._on_event = progress, None if is_off else on_event
        of_type("rng", rng, bool)
        check_functions(on_event=self._on_event)
        self._job: LoopJob | AdapterJob
        if adapter is None:
            self._job = LoopJob(rng, self._attempt, os.path.realpath(root))
        elif all(callable(getattr(adapter, name, None)) for name in ("capture", "restore")):
            self._job = AdapterJob(rng, adapter)
        else:
            raise Invalid("an adapter needs the methods capture() and restore(state, artifacts)")
        if reshard is not None:
            self._job.reshard = partial(share_of, reshard)
        self._listener: Callable[[Event], object] | None = None
        self._bar: _native.ProgressBar | None = None
        self._track_once_started: Callable[[list[Row], int], None] | None = None
        self._iterated = False

    def __enter__(self) -> Self:
        if self._attempt.is_entered:
            raise Invalid("a Run is entered once; make a new one to resume")
        self._listener = None if self._on_event is None else in_this_context(self._on_event)
        try:
            self._attempt.open(self._listener, self._signals)
            if self._plan is not None:
                self._resume(self._plan)
            return self
        except BaseException as error:
            self._close(error)
            raise

    @_native.run_to_completion
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        try:
            if error is None and self._attempt.is_running and not self._attempt.is_forked:
                self.finish()
        finally:
            self._close(error)

    def __iter__(self) -> Iterator[Step]:
        """Yields the steps that are left. The end of the loop's body is the step's boundary."""
        if self._iterated:
            raise Invalid("a Run is iterated once; make a new one to resume")
        plan = self._running()
        self._iterated = True
        return self._steps(plan)

    def _steps(self, plan: list[Row]) -> Iterator[Step]:
        job = self._job if isinstance(self._job, LoopJob) else None
        self._before_steps()
        while (cursor := self.cursor) < len(plan):
            step = Step(*plan[cursor])
            step._job, step._reused = job, cursor < self.reused
            step._log = partial(self._attempt.log, cursor)
            if job is not None:
                job.check_tracked()
                job.activity.take()
            yield step
            if self.cursor > cursor:
                # The body called `boundary` itself.
                continue
            if job is not None and not job.activity.take():
                raise Invalid(
                    f"step {step.name!r} was not marked finished, because the loop's thread used "
                    "none of run.state, run.artifacts, run.defer and step.module in it. If it has "
                    "nothing to save, call step.skip(). Do not give a run to list() or to a pool, "
                    "which take all its steps at once"
                )
            self.boundary(step)
        self.finish()

    def start(self, steps: Steps | None = None, identity: object = None) -> int:
        """Resumes, and returns the cursor. It is for a loop that calls `boundary` itself.

        Call it just before the first step, since it restores the random generators. If the
        steps were given to `Run`, call it with no arguments.

        Raises:
            Mismatch: The root holds another job.
            Corrupt: No stored generation passes its checks.
            NotFound: `resume` is `"required"`, and there is no checkpoint.
            Exists: `resume` is `"never"`, and there is one.
            StorageError: The root or the mirror cannot be read.
            NewerFormat: A later release of stepkeep wrote the root.
            DeviceError: A device that the state needs is missing.
            RankFailed: Another rank could not start.
        """
        self._entered()
        if self._plan is None and steps is not None:
            if identity is not None:
                self._identity = self._identity | encode_identity(identity)
            self._resume(plan_of(steps))
        elif steps is not None or identity is not None:
            raise Invalid("the run has its steps already; call run.start() with no arguments")
        self._running()
        self._before_steps()
        return self.cursor

    def _before_steps(self) -> None:
        self._job.before_steps()
        if self._attempt.is_running:
            # Until now the caller was loading, which is no stall.
            self._entered().has_next_step()

    def _resume(self, plan: list[Row]) -> None:
        self._plan = plan
        self._job.streams = Streams(self._entered().streams(), self._borrows)
        if self._moves_devices:
            self._job.device_for = self._entered().device_for
        self._entered().start(weakref.proxy(self._job), plan, self._identity)
        if self._track_once_started is not None:
            self._track_once_started(plan, self.cursor)
        if self._progress:
            self._bar = _native.ProgressBar(self.cursor, len(plan))
            self._show()

    def boundary(self, step: Step | str | int, quiesce: Callable[[], object] | None = None) -> None:
        """Marks a step as finished, and commits if that is due. Iterating the run does this itself.

        After a `StorageError` the step counts as finished and the loop may go on, unless this was
        the last step or a stop; the next boundary commits. Any other error ends the run, as does
        any error in a group.

        Args:
            step: The step, its name or its position.
            quiesce: Called before a commit. It must wait for your own background work.

        Raises:
            Stopped: A stop was requested, and this step is durable.
            Invalid: Another step is due, or the state or an artifact cannot be saved.
            StorageError: The commit failed, for example on a full disk.
            Fenced: Another writer has taken the root over.
            RankFailed: Another rank failed or left.
        """
        plan, cursor = self._running(), self.cursor
        check_functions(quiesce=quiesce)
        due = Step(*plan[cursor]) if cursor < len(plan) else None
        try:
            is_due = due is not None and step in (due, due.name, cursor)
        except (RuntimeError, ValueError):
            # An array, which compares element by element.
            is_due = False
        if not is_due:
            expected = "every step is finished" if due is None else f"the next step is {due}"
            raise Invalid(f"run.boundary was called for {step!r:.200}, but {expected}")
        self._job.after_step()
        self._job.deferred.at_this_boundary = quiesce
        try:
            goes_on = self._entered().boundary(cursor)
        except BaseException as error:
            if not self._entered().survives(cursor, error):
                # Closed, so that nothing later captures a state that has changed since.
                self._close(error)
            raise
        finally:
            self._job.deferred.at_this_boundary = None
            self._job.after_boundary()
        self._show()
        if not goes_on:
            self.finish()

    def finish(self) -> None:
        """Waits for the last commit and frees the root. The last boundary does this itself.

        Raises:
            Stopped: The last boundary took a stop.
            Error: The last commit failed, as for `boundary`.
        """
        if self._attempt.has_ended():
            return
        steps = len(self._running())
        try:
            if isinstance(self._job, LoopJob):
                self._job.check_at_end()
            reason = self._entered().finish()
            if self._group is not None and (reason is not None or self.cursor == steps):
                self._group.end_together()
            self._close()
        except BaseException as error:
            self._close(error)
            raise
        if reason is not None:
            exit_quietly_if_uncaught()
            raise Stopped(self.cursor, reason)
        if self.cursor == steps and isinstance(self._job, LoopJob):
            if unsaved := self._job.artifacts.never_taken():
                warn(
                    f"no step was left to run, so the artifacts {unsaved} are not saved; assign "
                    "artifacts inside a step"
                )
        elif self.cursor < steps:
            warn(
                f"the run was left after {self.cursor} of {steps} steps, of which {self.durable} "
                "are durable; a step that is left by break or return does not count, so to stop "
                "after a step, call run.request_stop() in it"
            )

    @_native.run_to_completion
    def _close(self, error: BaseException | None = None) -> None:
        if self._bar is not None:
            self._bar.close()
        self._attempt.close(error)
        self._job.after_boundary()

    @property
    def cursor(self) -> int:
        """How many steps are finished."""
        return self._attempt.cursor

    @property
    def reused(self) -> int:
        """How many steps a fork kept, if this attempt must replay any of them, and otherwise 0."""
        return self._job.reused

    @property
    def durable(self) -> int:
        """How many steps are committed, and so survive a kill. In a group, on every rank."""
        return self._entered().durable

    @property
    def mirrored(self) -> int:
        """How many steps the mirror holds, of every rank. Without a mirror it is 0."""
        return self._entered().mirrored

    @property
    def scratch(self) -> Path:
        """A folder for temporary files. A later run removes it once this process has ended."""
        return self._entered().scratch()

    def device_for(self, stored: object) -> str:
        """Returns the device that takes the place of `stored`, such as `"cuda:3"`, in this attempt.

        The state's tensors and a tracked model have been moved already. Use this for a device that
        you saved as text.
        """
        return self._entered().device_for(check_text(str(stored), "the stored device"))

    @property
    def state(self) -> dict[Any, Any]:
        """A dict for all that steps change and later steps need. Each commit saves it."""
        job = self._loop("state")
        job.note_activity()
        return job.state

    @state.setter
    def state(self, state: Mapping[Any, Any]) -> None:
        own = self.state
        try:
            entries = dict(state)
        except (TypeError, ValueError) as error:
            if isinstance(state, Iterator | Mapping):
                # The program's own code may have raised it.
                raise
            raise wrong("run.state", "a dict", state) from error
        own.clear()
        own.update(entries)

    @property
    def artifacts(self) -> MutableMapping[str, Any]:
        """Finished results by name: bytes, a `Path`, a `Frozen` path or a dict of tensors.

        Each is saved once, at the end of the step that assigned it. From then on it reads as a
        `Stored`, which may wait for the commit in flight.
        """
        job = self._loop("artifacts")
        job.note_activity()
        return job.artifacts

    def track(
        self,
        model: object,
        *,
        rebuild: Callable[[Step], object] | None = None,
        strict: bool = False,
        works_ahead: bool | None = None,
    ) -> None:
        """Saves what each step changes in the torch model, and puts that back on resume.

        That is the step's own submodule, and the tensors that it changed elsewhere. See
        docs/how-to/tracking.md.

        Args:
            model: A `torch.nn.Module`. Each step's name must be that of one of its submodules.
            rebuild: Called on a resume for each finished step, before its tensors are loaded. It
                must replace modules as that step did.
            strict: Makes each warning of `track` an error.
            works_ahead: Whether workers change the modules of later steps while earlier steps run.
                Such a change is then saved only with its own step.

        Raises:
            Invalid: A step names no submodule, or a step has run already.
            Mismatch: The model cannot take what the finished steps saved.
        """
        track = self._loop("track").track
        check_functions(rebuild=rebuild)
        if works_ahead is not None:
            of_type("works_ahead", works_ahead, bool)
        track = partial(track, model, rebuild=rebuild, strict=strict, works_ahead=works_ahead)
        self._once_started(track)

    def track_changes(self, model: object, *, replicated: bool = False) -> Tracker:
        """Like a strict `track`, for steps that have no module of their own.

        Only the parameters and buffers that a step changed are saved, and a resume loads them
        when you call `Tracker.load`. See docs/how-to/tracking.md.

        Args:
            model: A `torch.nn.Module`.
            replicated: Says that every rank of the group has the same model at each boundary.
                Rank 0 then stores it, and sends it to the others on a resume.

        Raises:
            Invalid: A step has run already, or `replicated` lacks a group that works on the CPU.
            Mismatch: This is not the model that the job began with.
        """
        job, replicas = self._loop("track_changes"), None
        if of_type("replicated", replicated, bool):
            if self._group is None:
                raise Invalid("replicated=True needs a run with a group; pass group= to Run")
            replicas = self._group.for_tensors()
        store = job.track_changes(model, replicas)
        self._once_started(partial(job.resume_changes, store))
        return Tracker(store, job.activity)

    def _once_started(self, track: Callable[[list[Row], int], None]) -> None:
        if self._attempt.is_running or self._attempt.has_ended():
            track(self._running(), self.cursor)
        else:
            self._track_once_started = track

    def defer(self, future: Future) -> None:
        """Makes the next commit wait for `future.result()`. If that raises, the run ends."""
        self._job.deferred.add(future)
        self._job.note_activity()

    def log(self, /, **numbers: SupportsFloat) -> None:
        """Records numbers for the step that is running, as `Step.log` does."""
        self._attempt.log(None, numbers)

    def tick(self, phase: str | None = None) -> None:
        """Reports progress inside a long step, so that it does not count as stalled.

        `phase` names what the step is doing, for `stepkeep status`. Any thread may call it.
        """
        self._entered().tick(None if phase is None else check_text(str(phase), "phase"))

    @property
    def board(self) -> Board:
        """The board for the run's workers. Their ticks count as the run's own."""
        return Board._of(self._entered().board())

    @property
    def sampler(self) -> Sampler:
        """The sampler that reads the CPU, memory and GPU use of this process and its children."""
        return Sampler._of(self._entered().sampler())

    def request_stop(self) -> None:
        """Makes the next boundary commit and raise `Stopped`.

        Any thread or signal handler may call it.
        """
        self._entered().request_stop(False)

    @property
    def stop_requested(self) -> bool:
        """Whether a signal or `request_stop` has asked for a stop."""
        return self._entered().stop_requested

    def request_commit(self) -> None:
        """Makes the next boundary commit, whether or not the interval is due."""
        self._entered().request_commit()

    def flush(self) -> None:
        """Waits for the commit in flight, and for the checks that `verify="lazy"` put off.

        If the commit failed, it raises as `boundary` does. If it was dropped because a borrowed
        tensor changed, it raises `Invalid`.
        """
        if self._attempt.is_running:
            self._entered().flush()

    def _show(self) -> None:
        if self._bar is not None and self._plan is not None:
            upcoming = self._plan[self.cursor : self.cursor + 1]
            self._bar.show(self.cursor, "".join(name for _, _, name in upcoming))

    def _entered(self) -> _native.Engine:
        return self._attempt.engine

    def _running(self) -> list[Row]:
        self._entered()
        if self._attempt.has_ended():
            raise Invalid("the run has ended; make a new Run to resume")
        if not self._attempt.is_running or self._plan is None:
            raise Invalid("the run has no steps; give them to Run, or to run.start")
        return self._plan

    def _loop(self, name: str) -> LoopJob:
        if not isinstance(self._job, LoopJob):
            raise Invalid(
                f"run.{name} cannot be used when the run has an adapter; return all that is to be "
                "saved from the adapter's capture()"
            )
        return self._job
