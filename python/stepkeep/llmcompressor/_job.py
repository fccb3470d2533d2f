"""One call of `oneshot`, as one run."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

from .._plugin import Jobs
from ._identity import identity_of, is_known, pipeline_of, unknown
from ._metrics import Metrics
from ._passes import OUTSIDE_LAYERS, run_pass_without_data, run_traced_pass
from ._progress import Pass, Progress
from ._ranks import Ranks


def run_job(
    host: SimpleNamespace, jobs: Jobs, oneshot: Any, loader: Any, stage: str | None
) -> None:
    recipe = oneshot.recipe
    modifiers = host.create_instance(recipe, target_stage=stage).modifiers if recipe else []
    if not modifiers:
        host.apply_recipe_modifiers(oneshot, loader, stage)
        return
    jobs.refuse_unknown(unknown(host, oneshot, modifiers))
    identity = identity_of(host, jobs, oneshot, modifiers, loader)
    ranks = Ranks(host)
    metrics = Metrics(host, ranks)
    # The pipeline replaces the activations in its cache, and never writes into them.
    keywords = {"snapshot": "borrow", "replay": True, **ranks.run_keywords()}
    with jobs.run(None, identity, **keywords) as run, metrics.listening(), ExitStack() as stack:
        # Without the recipe, so that a fork with another one draws the same rows.
        jobs.repeat_torch_draws({key: value for key, value in identity.items() if key != "recipe"})
        session = host.active_session()
        initialize, progress = session.initialize, None

        # By now experts and norms have their calibration form, and no modifier has added scales.
        def track_and_initialize(**keywords: Any) -> Any:
            nonlocal progress
            passes = _passes(host, oneshot, modifiers)
            progress = Progress(host, jobs, run, oneshot, passes, ranks, metrics)
            stack.enter_context(_replaced(host.SequentialPipeline, run_traced_pass, progress))
            stack.enter_context(_replaced(host.DataFreePipeline, run_pass_without_data, progress))
            return initialize(**keywords)

        stack.enter_context(mock.patch.object(session, "initialize", track_and_initialize))
        host.apply_recipe_modifiers(oneshot, loader, stage)
        if progress is not None:
            progress.end_job()


def _replaced(
    pipeline: Any, run_pass: Callable[[Progress, Callable[[], None]], None], progress: Progress
) -> Any:
    original = pipeline.__call__

    def call(*arguments: Any, **keywords: Any) -> None:
        run_pass(progress, partial(original, *arguments, **keywords))

    return mock.patch.object(pipeline, "__call__", staticmethod(call))


def _passes(host: SimpleNamespace, oneshot: Any, modifiers: Sequence[Any]) -> list[Pass]:
    pipeline, passes = pipeline_of(host, oneshot), []
    for group in [[m] for m in modifiers] if pipeline == "independent" else [list(modifiers)]:
        label = "+".join(type(modifier).__name__.removesuffix("Modifier") for modifier in group)
        is_traced = pipeline != "datafree"
        if pipeline in (None, "independent"):
            is_traced = any(modifier.requires_calibration_data for modifier in group)
        passes.append(Pass(label, None if is_traced else _layers(host, oneshot.model, group)))
    return passes


def _layers(host: SimpleNamespace, model: Any, modifiers: Sequence[Any]) -> list[str]:
    """The steps of a pass without data. An unknown modifier may need to see all modules at once."""
    layers: list[str] = []
    if all(map(is_known, modifiers)):
        # Not the user's targets, which may part two projections that share a scale.
        for name, _ in host.match_named_modules(model, host.infer_sequential_targets(model, None)):
            if name and not (layers and name.startswith(f"{layers[-1]}.")):
                layers.append(name)
    return [*layers, OUTSIDE_LAYERS]
