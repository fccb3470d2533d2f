"""A job's plan, and how far this attempt has come in it."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import stepkeep

from .._plugin import Jobs, data_digest
from ._carried import Carried, schemes_of, set_schemes
from ._identity import checked_digest
from ._seams import HOST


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
        model: Any,
        passes: Sequence[Pass],
    ) -> None:
        self.run, self.host, self.model, self._jobs = run, host, model, jobs
        self._batches: list[str | None] = []
        """The digests of the first pass's batches."""
        self._is_distributed: bool = host.distributed.is_initialized()
        self._tracker = run.track_changes(model, replicated=self._is_distributed)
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
            self.run.start(self._steps, {"batches": data_digest(self._batches)})
        layers = self._passes.pop(0).layers
        count = self._traced if layers is None else len(layers)
        if (layers is None) != (traced is not None) or (traced and len(traced) != count):
            raise HOST.refusal("its passes do not all cut the model into the same subgraphs")
        self._start, self._end = self._end, self._end + count
        return min(self.run.cursor, self._end) - self._start

    def load(self, carried: Carried) -> None:
        """Gives the model the pass's finished steps. Call it once the modifiers have started."""
        run, self._carried = self.run, carried
        for position in range(self._start, min(run.cursor, self._end)):
            if (name := f"schemes/{position}") in run.artifacts:
                set_schemes(self.host, self.model, json.loads(run.artifacts[name].read()))
        self._tracker.load(self._end)
        if self._start < run.cursor < self._end:
            carried.restore(run.state)
            # Or the activations would stay in memory after the next step has replaced them.
            run.state.clear()
            self._restore_generators()

    def compare(self, modules: Mapping[str, Any]) -> None:
        self._tracker.compare(modules)
        self._wait_for_ranks()

    def begin_step(self, modules: Mapping[str, Any]) -> None:
        self.compare(modules)
        self._schemes = schemes_of(self.host, modules)

    def end_step(self, modules: Mapping[str, Any]) -> None:
        """Commits, unless this is the pass's last step, which `end_pass` commits."""
        run, now = self.run, schemes_of(self.host, modules)
        changes = {
            name: now.get(name) for name, had in self._schemes.items() if now.get(name) != had
        }
        if changes:
            run.artifacts[f"schemes/{run.cursor}"] = json.dumps(changes).encode()
        if run.cursor + 1 < self._end and self._carried is not None:
            self._commit(self._carried.capture())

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
        self._wait_for_ranks()
        self.run.boundary(self.run.cursor)

    def _restore_generators(self) -> None:
        """Restores the global generators once, since skipped steps draw no numbers."""
        if not self._has_generators:
            self._has_generators = True
            self.run.start()

    def _wait_for_ranks(self) -> None:
        """Offloaded weights are shared, so no rank may write while the first one reads them."""
        if self._is_distributed:
            self.host.distributed.barrier()
