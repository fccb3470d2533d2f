"""One call of `quantize`, as one run."""

import copy
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any, TypeAlias
from unittest import mock

import stepkeep

from .._plugin import Jobs, data_digest
from . import _replay
from ._identity import identity_of, unknown
from ._losses import reported_losses
from ._seams import HOST
from ._tuned import Modules

_Forward: TypeAlias = Callable[[Modules, Callable[[], None]], Any]
"""Makes a reused block's outputs. It gets the block's modules, and the call that restores them."""


def run_job(host: SimpleNamespace, jobs: Jobs, compressor: Any) -> Any:
    if os.environ.get("AR_RESUME_DIR"):
        raise stepkeep.Invalid(
            "AR_RESUME_DIR turns on auto-round's own resume, which skips layers that stepkeep "
            "must restore; unset it"
        )
    compressor.post_init()
    jobs.refuse_unknown(unknown(host, compressor))
    groups = compressor.quant_block_list or host.get_block_names(compressor.model)
    if not (blocks := [block for group in groups for block in group]):
        return host.quantize(compressor)
    # auto-round makes new outputs for each block, and never writes into the last ones.
    identity = identity_of(host, compressor, blocks)
    with jobs.run(None, identity, snapshot="borrow", replay=True) as run:
        job = _Job(host, jobs, run, compressor, groups)
        with job.in_place():
            result = host.quantize(compressor)
        job.check_finished()
    return result


class _Job:
    """What auto-round calls in place of its own methods."""

    def __init__(
        self,
        host: SimpleNamespace,
        jobs: Jobs,
        run: stepkeep.Run,
        compressor: Any,
        groups: Sequence[Sequence[str]],
    ) -> None:
        self._host, self._jobs, self._run, self._compressor = host, jobs, run, compressor
        size = compressor.nblocks if compressor.need_calib else 1
        self._plan = [list(g[i : i + size]) for g in groups for i in range(0, len(g), size)]
        """The names of each step's modules."""
        self._last_blocks = {group[-1] for group in groups}
        self._position = 0
        """How many steps this attempt has gone through, by tuning or by restoring."""
        self._has_started = False

    @contextmanager
    def in_place(self) -> Iterator[None]:
        composer = self._compressor.alg_composer
        seams: list[tuple[Any, str, Callable[..., Any]]] = [
            (self._compressor, "cache_data", self._cache_data),
            (composer, "compress_block", self._compress_block),
            (composer, "compress_layer_outside_block", self._compress_layer),
            (composer.block_forward, "_select_batch", partial(self._tick, None)),
        ]
        tuning = partial(self._tick, "tuning", self._host.next_batch)
        with ExitStack() as stack:
            for owner, name, ours in seams:
                stack.enter_context(
                    mock.patch.object(owner, name, partial(ours, getattr(owner, name)))
                )
            stack.enter_context(
                mock.patch.object(self._host.IndexSampler, "next_batch", lambda it: tuning(it))
            )
            yield

    def check_finished(self) -> None:
        if self._position < len(self._plan):
            raise HOST.refusal(f"it skipped the planned step {self._plan[self._position]}")

    def _tick(self, phase: str | None, original: Callable[..., Any], *arguments: Any) -> Any:
        self._run.tick(phase)
        return original(*arguments)

    def _cache_data(
        self,
        original: Callable[..., Any],
        block_names: Any,
        nsamples: int,
        layer_names: Sequence[str] | None = None,
        **keywords: Any,
    ) -> Any:
        """Digests each batch that the model is called with, and then starts the run."""
        batches: list[str] = []
        unreadable: list[str] = []

        def note(_: object, arguments: Any, named: Any) -> None:
            self._run.tick("reading data")
            try:
                batches.append(data_digest([arguments, named]))
            except stepkeep.Invalid as error:
                # Not raised here, since auto-round drops a batch that fails.
                unreadable.append(f"the data set ({error})")

        self._run.tick("reading data")
        with self._compressor.model.register_forward_pre_hook(note, with_kwargs=True):
            inputs = original(block_names, nsamples, layer_names, **keywords)
        if not self._has_started:
            # Those without inputs are only rounded, which every attempt does again.
            layers = [[name] for name in layer_names or () if name in inputs]
            if len(layers) > 1 and not isinstance(self._compressor.dataset, str | list | tuple):
                # It is read again between two steps, and might then be shuffled differently.
                unreadable.append("a data loader with several tuned layers outside the blocks")
            self._jobs.refuse_unknown(unreadable if batches else ["this model's calibration"])
            self._plan += layers
            self._start(data_digest(batches))
        return inputs

    def _start(self, data: str | None) -> None:
        self._has_started = True
        steps = [stepkeep.Step("layer", i, "+".join(names)) for i, names in enumerate(self._plan)]
        self._run.start(steps, {"data": data})

    def _compress_block(
        self,
        original: Callable[..., Any],
        block: Any,
        fp_inputs: Any,
        input_others: Any,
        block_ctx: Any,
        **keywords: Any,
    ) -> Any:
        """Returns the next block's inputs: from the quantized model, and from the original one."""
        names = block_ctx.block_names
        tune = partial(original, block, fp_inputs, input_others, block_ctx, **keywords)
        forward = None
        if fp_inputs is not None and names[-1] not in self._last_blocks:
            composer = self._compressor.alg_composer
            inputs = fp_inputs, keywords.get("q_inputs"), input_others
            forward = partial(_replay.block_outputs, composer, block, inputs, tune)
        outputs = self._step(names, tune, forward)
        # If the next block is finished too, auto-round looks only at the size of its inputs.
        return outputs or (None, copy.copy(fp_inputs))

    def _compress_layer(
        self, original: Callable[..., Any], layer: Any, fp_inputs: Any = None, **keywords: Any
    ) -> None:
        tune = partial(original, layer, fp_inputs, **keywords)
        if fp_inputs is None:
            tune()
        else:
            self._step([layer.global_name], tune, None)

    def _step(self, names: list[str], tune: Callable[[], Any], forward: _Forward | None) -> Any:
        """Tunes or replays, and commits; or restores. Returns what `tune` did, if that is needed.

        Only a step whose outputs feed the next one has a `forward`.
        """
        if not self._has_started:
            self._start(None)
        run, position = self._run, self._position
        if self._plan[position : position + 1] != [names]:
            raise HOST.refusal(f"it tunes {names} in another order than stepkeep planned")
        self._position += 1
        description, tensors = f"changes/{position}", f"layers/{'+'.join(names)}"
        generators, torch = f"generators/{position}", self._host.torch
        is_finished, is_reused = position < run.cursor, position < run.reused
        run.tick("restoring" if is_finished else "replaying" if is_reused else "calibrating")
        modules = Modules(self._host, self._compressor.model, names)

        def restore() -> None:
            modules.restore(run.artifacts[description], run.artifacts[tensors], run.device_for)

        if is_finished:
            restore()
            if self._position < run.cursor:
                return None
            # The generators are as this step left them, since packing may draw too.
            run.start()
            return run.state["outputs"]
        if is_reused:
            outputs = None
            if forward is None:
                restore()
            else:
                with torch.no_grad():
                    outputs = forward(modules, restore)
            _replay.restore_generators(torch, run.artifacts.get(generators))
        else:
            with reported_losses(self._host.logger) as losses:
                outputs = tune()
            run.log(**losses)
            run.artifacts[description], run.artifacts[tensors], unsaved = modules.describe()
            self._jobs.refuse_unknown(f"{name}, which tuning changed" for name in unsaved[:3])
            run.artifacts[generators] = _replay.generators(torch)
        run.state["outputs"] = outputs if forward else None
        run.boundary(position)
        run.tick("packing")
        return outputs
