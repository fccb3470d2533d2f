"""Makes again what a tuned step left for the next: the block's outputs, and the generators."""

import json
import random
import warnings
from collections.abc import Callable
from typing import Any
from unittest import mock

import stepkeep

from ._tuned import Modules


def generators(torch: Any) -> bytes:
    """The generators that auto-round draws from: `random` picks the batches of each block."""
    return json.dumps([random.getstate(), bytes(torch.get_rng_state().tolist()).hex()]).encode()


def restore_generators(torch: Any, stored: stepkeep.Stored | None) -> None:
    if stored is None:
        message = (
            "an older stepkeep tuned this fork's kept steps and did not save their random "
            "generators, so the later steps draw other batches than they did in the parent root"
        )
        warnings.warn(message, stepkeep.RunWarning, stacklevel=1)
        return
    (version, words, gauss), state = json.loads(stored.read())
    random.setstate((version, tuple(words), gauss))
    torch.set_rng_state(torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8))


def block_outputs(
    composer: Any,
    block: Any,
    inputs: tuple[Any, Any, Any],
    compress: Callable[[], Any],
    modules: Modules,
    restore: Callable[[], None],
) -> tuple[Any, Any]:
    """What `compress` would return, with `restore` in place of its tuning.

    `inputs` are those from the original model, those from the quantized one, and the keywords.
    """
    reference, quantized, others = inputs

    def forward(hidden: Any) -> Any:
        outputs = composer.block_forward(block, hidden, others)
        return composer.block_forward.last_output_dict or outputs

    hidden = reference if quantized is None else quantized
    if composer.preprocessors:
        # The reference comes from the block as AWQ has smoothed it, which no step saves.
        with modules.undone(), mock.patch.object(composer.block_quantizer, "quantize_block"):
            _, reference = compress()
    else:
        reference = forward(reference)
    restore()
    return forward(hidden) if composer.block_quantizer.enable_quanted_input else None, reference
