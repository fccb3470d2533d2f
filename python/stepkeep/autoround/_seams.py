"""All of auto-round that the plug-in calls or replaces."""

import re
from types import SimpleNamespace

from .._plugin import Host

HOST = Host("auto-round", works="0.16.1")

_COMPRESSOR = "auto_round.compressors.orchestrator:CompressionOrchestrator"
_COMPOSER = "auto_round.algorithms.composer:AlgorithmComposer"
ENTRY = f"{_COMPRESSOR}.quantize"
UNKNOWN_ENTRIES = {
    "auto_round.compressors.diffusion_mixin:DiffusionMixin.quantize": "a diffusion model",
    "auto_round.compressors.model_free:_ModelFreeCompressorCore.run": (
        "model-free mode (disable_model_free=True turns it off)"
    ),
}
"""Jobs that can quantize without ever coming to `ENTRY`."""

_SEAMS = {
    ENTRY: [],
    f"{_COMPRESSOR}.post_init": [],
    f"{_COMPRESSOR}.cache_data": ["block_names", "nsamples", "layer_names"],
    f"{_COMPOSER}.compress_block": ["block", "fp_inputs", "input_others", "block_ctx", "q_inputs"],
    f"{_COMPOSER}.compress_layer_outside_block": ["layer", "fp_inputs"],
    f"{_COMPOSER}.members": [],
    "auto_round.algorithms.composer:BlockContext": ["block_names"],
    "auto_round.algorithms.block_runner:BlockForwardRunner._select_batch": [],
    "auto_round.algorithms.quantization.base:BaseQuantizer.quantize_block": [],
    "auto_round.compressors.utils:IndexSampler": [],
    "auto_round.compressors.utils:IndexSampler.next_batch": [],
    "auto_round.data_type:QUANT_FUNC_WITH_DTYPE": [],
    "auto_round.envs:environment_variables": [],
    "auto_round.logger:logger": [],
    "auto_round.schemes:QuantizationScheme": [],
    "auto_round.utils:check_to_quantized": [],
    "auto_round.utils:compile_func": ["fun", "device"],
    "auto_round.utils:get_block_names": [],
    "auto_round.utils:is_quantized_input_module": [],
    "auto_round.wrapper:WrapperWALayer": ["orig_layer", "enable_torch_compile", "device"],
    "torch": [],
}


def find() -> SimpleNamespace:
    """Each seam under the last part of its name."""
    found = {re.split("[.:]", seam)[-1]: HOST.find(seam, takes=t) for seam, t in _SEAMS.items()}
    return SimpleNamespace(**found)
