"""llm-compressor's two pipelines, made to commit after each step and to leave out finished ones."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

from ._carried import Carried
from ._progress import Finished, Progress

OUTSIDE_LAYERS = "other modules"
"""The last step of a pass without data."""

_FINISHED = SimpleNamespace(submodule_dict=lambda _: {}, submodules=lambda _: [], input_names=set())
"""Stands for a finished subgraph, so that none of its weights is onloaded."""


def run_traced_pass(progress: Progress, pipeline: Callable[[], None]) -> None:
    progress.before_pass()
    seams = _TracedPass(progress)
    with mock.patch.multiple(
        progress.host.pipeline,
        trace_subgraphs=seams.trace,
        IntermediatesCache=SimpleNamespace(
            from_dataloader=seams.load, empty=progress.host.IntermediatesCache.empty
        ),
        _submit_subgraph_staging=seams.stage,
        subgraph_onload_modules=seams.onload,
        _get_batches=seams.batches,
        subgraph_offload_modules=seams.offload,
    ):
        pipeline()
    progress.end_pass()


class _TracedPass:
    """What the sequential pipeline calls in place of its own functions, in this order."""

    def __init__(self, progress: Progress) -> None:
        self._progress, self._host = progress, progress.host
        self._subgraphs: list[Any] = []
        """The pipeline's own list. The finished ones are replaced in it just before the loop."""
        self._finished = 0
        """How many finished subgraphs the pipeline has still to go through."""
        self._is_looping = False
        self._staging: Any = None

    def trace(self, model: Any, *arguments: Any, **keywords: Any) -> list[Any]:
        self._subgraphs = list(self._host.trace_subgraphs(model, *arguments, **keywords))
        return self._subgraphs

    def load(self, loader: Any, *arguments: Any, **keywords: Any) -> Any:
        progress, model = self._progress, self._progress.model
        # Also if they are replaced at once: a loader with a generator of its own must advance.
        activations = self._host.from_dataloader(progress.noting(loader), *arguments, **keywords)
        names = [_name_of(subgraph.submodule_dict(model)) for subgraph in self._subgraphs]
        self._finished = progress.begin_pass(names)
        finished = [
            Finished(subgraph.submodule_dict(model), partial(self._forward, subgraph, activations))
            for subgraph in self._subgraphs[: self._finished]
        ]
        self._subgraphs[: self._finished] = [_FINISHED] * self._finished
        progress.load(Carried(self._host, model, activations), finished)
        self._is_looping = True
        return activations

    def _forward(self, subgraph: Any, activations: Any) -> None:
        host, model = self._host, self._progress.model
        modules, count = subgraph.submodule_dict(model), len(activations.batch_intermediates)
        placed = host.subgraph_onload_modules(modules)
        with host.disable_hooks():
            for number, inputs in host._get_batches(
                activations, count, subgraph.input_names, "Replaying"
            ):
                self._progress.run.tick("replaying")
                activations.update(number, subgraph.forward(model, **inputs))
                activations.delete(number, subgraph.consumed_names)
        host.subgraph_offload_modules(modules, placed)

    def stage(self, executor: Any, modules: Any, current_modules: Any, pin_memory: bool) -> Any:
        if pin_memory and modules:
            # Pinning replaces the next subgraph's tensors, which would be taken for a change.
            self._progress.compare(modules)
        staged = self._host._submit_subgraph_staging(executor, modules, current_modules, pin_memory)
        self._staging = staged and staged[1]
        return staged

    def onload(self, modules: Mapping[str, Any]) -> Any:
        if self._is_looping and not self._finished:
            self._progress.begin_step(modules)
        return self._host.subgraph_onload_modules(modules)

    def batches(self, activations: Any, count: int, names: Any, description: str) -> Iterator[Any]:
        if self._finished:
            return
        phase = description.rpartition(" ")[2].lower()
        for batch in self._host._get_batches(activations, count, names, description):
            self._progress.run.tick(phase)
            yield batch
        self._progress.run.tick("compressing" if phase == "calibrating" else "offloading")

    def offload(self, modules: Mapping[str, Any], offload_kwargs: Any) -> None:
        """The boundary. The outputs are propagated, and all ranks have the same weights again."""
        self._host.subgraph_offload_modules(modules, offload_kwargs)
        if self._finished:
            self._finished -= 1
            return
        if self._staging is not None:
            # That thread changes the next subgraph's modules, and a boundary looks at all.
            self._staging.result()
        self._progress.end_step(modules)


def _name_of(modules: Mapping[str, Any]) -> str:
    """The module that holds most of a subgraph's others: usually its decoder layer."""
    sizes = Counter(outer for name in modules for outer in _lineage(name) if outer in modules)
    return max(modules, key=sizes.__getitem__, default="") or "model"


def _lineage(name: str) -> Iterator[str]:
    """The name, and then those of the modules above it."""
    yield name
    while name:
        yield (name := name.rpartition(".")[0])


def run_pass_without_data(progress: Progress, pipeline: Callable[[], None]) -> None:
    """The pipeline hands the modifiers the whole model at once. Here they get it layer by layer."""
    if progress.skips_pass():
        pipeline()
        return
    host, layers = progress.host, progress.next_layers()
    progress.before_pass()
    finished = progress.begin_pass()

    def by_layer(modules: list[Any]) -> None:
        steps: dict[str, dict[str, Any]] = {layer: {} for layer in layers}
        names = {module: name for name, module in progress.model.named_modules()}
        for module in modules:
            layer = next(filter(steps.__contains__, _lineage(names[module])), OUTSIDE_LAYERS)
            steps[layer][names[module]] = module
        done = [Finished(step) for step in list(steps.values())[:finished]]
        progress.load(Carried(host, progress.model), done)
        for step in list(steps.values())[finished:]:
            progress.begin_step(step)
            progress.run.tick("compressing")
            host.sequential_epoch_end(list(step.values()))
            progress.end_step(step)

    with mock.patch.object(host.LifecycleCallbacks, "sequential_epoch_end", by_layer):
        pipeline()
    progress.end_pass()
