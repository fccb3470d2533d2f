"""A job's plan, and how far this attempt has come in it."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import stepkeep

from .._plugin import Jobs
from ._carried import Carried, carries, grids_of, schemes_of, set_schemes
from ._identity import checked_digest
from ._metrics import Metrics
from ._ranks import Ranks
from ._seams import HOST


class Finished(NamedTuple):
    """A step that has its results."""

    modules: Mapping[str, Any]
    forward: Callable[[], None] | None = None
    """Takes the activations through it, if the pass has any."""


class Pass(NamedTuple):
    label: str
    layers: list[str] | None
    """The steps of a pass without data. Tracing gives those of the others."""


class Progress:
    """A pass calls `before_pass`, `begin_pass` and `load`, then `begin_step` and `end_step` for
    each step that is left, and then `end_pass`."""

    def __init__(
        self,
        host: SimpleNamespace,
        jobs: Jobs,
        run: stepkeep.Run,
        oneshot: Any,
        passes: Sequence[Pass],
        ranks: Ranks,
        metrics: Metrics,
    ) -> None:
        self.run, self.host, self.model, self._jobs = run, host, oneshot.model, jobs
        self._options, self._ranks, self._metrics = oneshot.dataset_args, ranks, metrics
        self._batches: list[str | None] = []
        """The digests of the first pass's batches."""
        self._tracker = run.track_changes(self.model, replicated=ranks.is_distributed)
        self._passes = list(passes)
        """The passes that have not begun."""
        self._steps: list[stepkeep.Step] = []
        self._traced = 0
        self._start = self._end = 0
        """The positions of this pass's first step and of the one after its last."""
        self._has_generators = False
        self._carried: Carried | None = None
        self._schemes: dict[str, str] = {}

    def skips_pass(self) -> bool:
        """Whether the pass comes before the first that is traced, when there is no plan yet.

        It needs no data, so every attempt runs it again, as a part of loading the model.
        """
        if self._steps or all(each.layers is not None for each in self._passes):
            return False
        return self._passes.pop(0) is not None

    def next_layers(self) -> list[str]:
        return (self._passes and self._passes[0].layers) or []

    def before_pass(self) -> None:
        """Call it before the pass draws its rows."""
        if self._steps and self.run.cursor == self._end:
            self._restore_generators()

    def noting(self, batches: Iterable[Any]) -> Iterator[Any]:
        """Yields the batches, and records the digests of the first pass's."""
        for batch in batches:
            if not self._steps:
                self._batches.append(checked_digest(self._jobs, batch))
            yield batch

    def begin_pass(self, traced: Sequence[str] | None = None) -> int:
        """Takes the names of a traced pass's subgraphs, and says how many steps are finished."""
        if not self._passes:
            raise HOST.refusal("it runs more passes than its recipe has")
        if not self._steps:
            self._traced = len(traced or ())
            names = [
                f"{each.label} {name}"
                for each in self._passes
                for name in ((traced or ()) if each.layers is None else each.layers)
            ]
            self._steps = [stepkeep.Step("layer", *row) for row in enumerate(names)]
            self.run.start(self._steps, self._ranks.identity_of(self._batches))
        layers = self._passes.pop(0).layers
        count = self._traced if layers is None else len(layers)
        if (layers is None) != (traced is not None) or (traced and len(traced) != count):
            raise HOST.refusal("its passes do not all cut the model into the same subgraphs")
        self._start, self._end = self._end, self._end + count
        return self._finished() - self._start

    def _finished(self) -> int:
        """The position after the last step of this pass that has its results."""
        return min(max(self.run.cursor, self.run.reused), self._end)

    def load(self, carried: Carried, steps: Sequence[Finished]) -> None:
        """Gives the model the pass's finished steps. Call it once the modifiers have started.

        In a fork, it takes the activations through those that are reused.
        """
        run, self._carried, finished = self.run, carried, self._finished()
        goes_on = self._start < finished < self._end
        if goes_on and run.cursor < finished:
            self._check_replay(finished)
        for position, step in enumerate(steps, self._start):
            self._check_grids(position, step.modules)
            if (name := f"schemes/{position}") in run.artifacts:
                set_schemes(self.host, self.model, json.loads(run.artifacts[name].read()))
        replays = goes_on and steps[0].forward is not None
        self._tracker.load(run.cursor if replays else self._end)
        if self._start < run.cursor < self._end:
            if goes_on:
                carried.restore(run.state)
            # Or the activations would stay in memory after the next step has replaced them.
            run.state.clear()
            self._restore_generators()
        while run.cursor < finished:
            if replays:
                self._replay(steps[run.cursor - self._start])
            self._commit(carried.capture() if goes_on else {})

    def _grids(self, position: int, modules: Mapping[str, Any]) -> dict[str, str]:
        """A pass's last step also quantizes the modules that lie in no subgraph."""
        return grids_of(dict(self.model.named_modules()) if position + 1 == self._end else modules)

    def _check_grids(self, position: int, modules: Mapping[str, Any]) -> None:
        """A recipe may have been allowed to change, but old scales fit only their own scheme."""
        if (stored := self.run.artifacts.get(f"grids/{position}")) is None:
            return
        saved = json.loads(stored.read())
        now, step = self._grids(position, modules), self._steps[position].name
        if other := [
            (n, saved.get(n), now.get(n)) for n in saved | now if saved.get(n) != now.get(n)
        ]:
            raise stepkeep.Mismatch(
                f"the recipe gives {other[0][0]} another scheme than the finished step {step!r} "
                f"had; keep the scheme of the finished layers, or fork with --before {step!r}",
                other,
            )

    def _check_replay(self, finished: int) -> None:
        if self._options.layerwise_compression:
            why = "layerwise_compression has packed the finished layers"
        elif carries(finished - 1) in self.run.artifacts:
            why = "AutoRoundModifier's inputs, or an observer's statistics, would be missing"
        else:
            return
        raise stepkeep.Invalid(
            f"this fork cannot be replayed up to {self._steps[finished].name!r}, since {why}; fork "
            "at one of the generations that `stepkeep status` lists. install(keep_every=N) keeps "
            "every Nth"
        )

    def _replay(self, step: Finished) -> None:
        """The first attempt passed on the outputs of either the quantized layer or the original."""
        position = self.run.cursor
        self._tracker.load(position + bool(self._options.propagate_error))
        self.compare(step.modules)
        if step.forward is not None:
            step.forward()
        self._ranks.wait()
        self._tracker.load(position + 1)

    def compare(self, modules: Mapping[str, Any]) -> None:
        self._tracker.compare(modules)
        self._ranks.wait()

    def begin_step(self, modules: Mapping[str, Any]) -> None:
        self.compare(modules)
        self._schemes, position = schemes_of(self.host, modules), self.run.cursor
        self.run.artifacts[f"grids/{position}"] = json.dumps(
            self._grids(position, modules)
        ).encode()

    def end_step(self, modules: Mapping[str, Any]) -> None:
        """Commits, unless this is the pass's last step, which `end_pass` commits."""
        run, now = self.run, schemes_of(self.host, modules)
        changes = {
            name: now.get(name) for name, had in self._schemes.items() if now.get(name) != had
        }
        if changes:
            run.artifacts[f"schemes/{run.cursor}"] = json.dumps(changes).encode()
        run.log(**self._metrics.take())
        if run.cursor + 1 < self._end and self._carried is not None:
            state = self._carried.capture()
            if state["observers"] or state["quantized_inputs"]:
                run.artifacts[carries(run.cursor)] = b""
            self._commit(state)

    def end_pass(self) -> None:
        """The modifiers' last calls may have quantized modules that were left over."""
        self._carried = None
        if self.run.cursor < self._end:
            self._commit({})

    def end_job(self) -> None:
        if self._passes:
            raise HOST.refusal("it runs fewer passes than its recipe has")
        if self._steps:
            # What the script draws next, as for a second job, must be what a straight run draws.
            self._restore_generators()

    def _commit(self, state: Mapping[str, Any]) -> None:
        self._has_generators, self.run.state = True, state
        self._ranks.wait()
        self.run.boundary(self.run.cursor)

    def _restore_generators(self) -> None:
        """Restores the global generators once, since skipped steps draw no numbers."""
        if not self._has_generators:
            self._has_generators = True
            self.run.start()
