"""What GPTQModel's loop calls, before its first layer and after each."""

import json
import statistics
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self
from unittest import mock

import stepkeep

from . import _source
from ._adapter import Adapter
from ._seams import HOST

_PHASES = {"forward_start": "calibrating", "quant_start": "quantizing"}
_NOT_IN_OLDER_ROOTS = (HOST.distribution, "seed", "config", "modules")
_CANNOT_REPLAY = (
    "this fork has no state, and GPTQModel cannot replay the kept layers to make it again; fork at "
    "one of the generations that `stepkeep status` lists. install(keep_every=N) keeps every Nth"
)


class Extension:
    """Holds a run open, and is one of the loop's extensions."""

    def __init__(
        self,
        host: SimpleNamespace,
        open_run: partial[AbstractContextManager[stepkeep.Run]],
        translated: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._host, self._open_run, self._translated = host, open_run, translated
        self._adapter = Adapter(host)
        self._stack = ExitStack()
        self._processors: tuple[Any, ...] = ()

    def __enter__(self) -> Self:
        self._open(also_allowed=[])
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)

    def _open(self, also_allowed: list[str]) -> None:
        allowed = self._open_run.keywords["allow_changes"] + also_allowed
        self.run = self._stack.enter_context(
            self._open_run(adapter=self._adapter, allow_changes=allowed)
        )

    def on_start(self, context: Any) -> int:
        """Resumes, and returns the position in GPTQModel's plan to go on from."""
        with self._translated():
            self.run.tick("hashing")
            identity, visited = self._adapter.bind(context), self._visited(context)
            cursor = self._start([_step(step) for step in visited], identity, context.model)
        self._report_progress(context)
        self._processors = context.processors
        plan = context.plan.steps
        return int(plan.index(visited[cursor])) if cursor < len(visited) else len(plan)

    def on_boundary(self, boundary: Any) -> None:
        with self._translated():
            self._log_losses(boundary.step)
            self.run.boundary(_step(boundary.step), boundary.quiesce)

    def request_stop(self) -> None:
        self.run.request_stop()

    def _log_losses(self, step: Any) -> None:
        """GPTQModel has a row for each module, whose loss is a number as text, or else words."""
        losses = []
        for row in (row for processor in self._processors for row in processor.log):
            if step.kind == "layer" and row.get("layer") == step.index:
                with suppress(ValueError):
                    losses.append(float(row.get("loss", "")))
        if losses:
            self.run.log(loss=statistics.fmean(losses), max_loss=max(losses))

    def _visited(self, context: Any) -> list[Any]:
        """The steps that get a boundary. The loop passes over some layers without one."""
        model, steps = context.model, list(context.plan.steps)
        settings, layers = model.quantize_config, [step for step in steps if step.kind == "layer"]
        if getattr(settings, "dynamic", None) and layers == steps:
            # AWQ also lists the modules that it only observes.
            is_awq = settings.method in ("awq", "paroquant")
            last = self._host.find_last_quantized_layer_index(
                settings,
                layer_modules=model.simple_layer_modules(
                    model.model.config,
                    settings,
                    is_awq_quantize=is_awq,
                    include_capture_only=is_awq,
                ),
                layer_names=[step.name for step in layers],
                layer_count=len(layers),
            )
            steps = steps if last is None else steps[: last + 1]
        if (wanted := getattr(model, "should_quantize_layer", None)) is None:
            return steps
        return [
            step
            for step in steps
            if step.kind != "layer"
            or wanted(model.model.get_submodule(step.name), step.name, step.index, settings)
        ]

    def _start(self, steps: list[stepkeep.Step], identity: dict[str, Any], model: Any) -> int:
        """Starts the run. If the root only spells the same job differently, reopens it."""
        try:
            return self.run.start(steps, identity)
        except stepkeep.Mismatch as error:
            if "replay" in error.differences:
                raise stepkeep.Invalid(_CANNOT_REPLAY) from None
            if not (respelled := _respelled(error.differences, model)):
                raise
            must_stop = self.run.stop_requested
            self._stack.__exit__(type(error), error, error.__traceback__)
        self._open(respelled)
        if must_stop:
            self.run.request_stop()
        return self.run.start(steps, identity)

    def _report_progress(self, context: Any) -> None:
        """Ticks at each stage of a layer, and at each module that is quantized."""

        def tick_before(owner: object, name: str) -> None:
            if (original := getattr(owner, name, None)) is None:
                return

            def ticking(*arguments: Any, **keywords: Any) -> Any:
                self.run.tick(_PHASES.get(keywords.get("stage", "")))
                return original(*arguments, **keywords)

            self._stack.enter_context(mock.patch.object(owner, name, ticking))

        tick_before(context.execution, "_subset_event_dispatch")
        for processor in context.processors:
            tick_before(processor, "process")
            tick_before(processor, "quantize_module")


def _respelled(differences: Mapping[str, tuple[str | None, str | None]], model: Any) -> list[str]:
    """The paths at which a root differs from this run, though the job is the same."""
    paths = [path for path in _NOT_IN_OLDER_ROOTS if differences.get(path, [""])[0] is None]
    files = {
        path.removeprefix("source."): (json.loads(stored), json.loads(current))
        for path, (stored, current) in differences.items()
        if path.startswith("source.") and stored and current
    }
    if files:
        paths += [f"source.{name}" for name in _source.same(Path(model.model_local_path), files)]
    return paths


def _step(theirs: Any) -> stepkeep.Step:
    return stepkeep.Step(theirs.kind, theirs.index, theirs.name)
