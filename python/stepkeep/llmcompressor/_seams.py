"""All of llm-compressor that the plug-in calls or replaces."""

import re
from types import SimpleNamespace

from .._plugin import Host

HOST = Host("llmcompressor", works="0.15.0")
ENTRY = "llmcompressor.entrypoints.oneshot:Oneshot.apply_recipe_modifiers"

_LOOP = "llmcompressor.pipelines.sequential.pipeline"
_SEAMS = {
    ENTRY: ["calibration_dataloader", "recipe_stage"],
    _LOOP: [],
    f"{_LOOP}:SequentialPipeline": [],
    f"{_LOOP}:trace_subgraphs": [],
    f"{_LOOP}:_submit_subgraph_staging": ["executor", "modules", "current_modules", "pin_memory"],
    f"{_LOOP}:subgraph_onload_modules": ["modules"],
    f"{_LOOP}:subgraph_offload_modules": ["modules", "offload_kwargs"],
    f"{_LOOP}:_get_batches": ["activations", "num_batches", "input_names", "desc"],
    f"{_LOOP}:IntermediatesCache.from_dataloader": [],
    f"{_LOOP}:IntermediatesCache": ["batch_intermediates"],
    f"{_LOOP}:LifecycleCallbacks.sequential_epoch_end": ["modules"],
    f"{_LOOP}:LifecycleCallbacks": [],
    f"{_LOOP}:active_session": [],
    f"{_LOOP}:infer_sequential_targets": ["model", "sequential_targets"],
    f"{_LOOP}:HooksMixin.disable_hooks": [],
    f"{_LOOP}:compute_subgraph_sqnr": [],
    f"{_LOOP}:get_main_device": [],
    "llmcompressor.utils.metric_logging:CompressionLogger": [],
    "llmcompressor.utils.metric_logging:CompressionLogger.set_results": ["name", "loss"],
    "llmcompressor.pipelines.cache:IntermediateValue": ["value", "device"],
    "llmcompressor.pipelines.data_free.pipeline:DataFreePipeline": [],
    "llmcompressor.observers.base:Observer": [],
    "llmcompressor.observers.base:Observer.get_statistics": [],
    "llmcompressor.recipe:Recipe.create_instance": ["target_stage"],
    "compressed_tensors.config:CompressionFormat": [],
    "compressed_tensors.quantization:QuantizationMetadata.clear_quantization": ["module"],
    "compressed_tensors.quantization:QuantizationStatus": [],
    "compressed_tensors.registry:standardize_lookup_name": [],
    "compressed_tensors.utils:match_named_modules": [],
    "datasets:Dataset": [],
    "torch.distributed": [],
}


def find() -> SimpleNamespace:
    """Each seam under the last part of its name."""
    found = {re.split("[.:]", seam)[-1]: HOST.find(seam, takes=t) for seam, t in _SEAMS.items()}
    return SimpleNamespace(**found)
