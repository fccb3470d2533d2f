"""What must be the same for a resume, and what the plug-in cannot vouch for."""

import dataclasses
import importlib.metadata
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from types import SimpleNamespace
from typing import Any

from .._plugin import as_text, data_digest, full_name, loaded_identity, weights_identity

_KNOWN_ALGORITHMS = {
    "auto_round.algorithms.quantization.adam_round.adam.AdamRoundQuantizer",
    "auto_round.algorithms.quantization.rtn.quantizer.OptimizedRTNQuantizer",
    "auto_round.algorithms.quantization.rtn.quantizer.RTNQuantizer",
    "auto_round.algorithms.quantization.sign_round.quantizer.SignRoundQuantizer",
    "auto_round.algorithms.quantization.sign_roundv2.quantizer.SignRoundV2Quantizer",
    "auto_round.algorithms.transforms.awq.base.AWQTransform",
}
_SETTINGS = (
    "amp",
    "amp_dtype",
    "enable_torch_compile",
    "low_gpu_mem_usage",
    "nblocks",
    "scale_dtype",
    "static_attention_dtype",
    "static_attention_granularity",
    "static_kv_dtype",
    "static_kv_granularity",
)
_NOT_SETTINGS = {
    # These change no result, and another machine may need others.
    "AR_AUTO_SCHEME_CACHE",
    "AR_DISABLE_DATASET_SUBPROCESS",
    "AR_DISABLE_META_LOAD",
    "AR_DISABLE_OFFLOAD",
    "AR_DISK_STREAM_MODEL",
    "AR_LOG_LEVEL",
    "AR_OMP_NUM_THREADS",
    "AR_WORK_SPACE",
    "AUTO_ROUND_CACHE",
    "LLAMA_CPP_ROOT",
}


def unknown(host: SimpleNamespace, compressor: Any) -> Iterator[str]:
    for member in compressor.alg_composer.members():
        # A subclass is not known: it may keep state of its own.
        if full_name(type(member)) not in _KNOWN_ALGORITHMS:
            yield f"the algorithm {type(member.config).__name__}"
        else:
            options = _options(member.config).items()
            yield from (f"the option {name}" for name, value in options if not _is_plain(value))
    if compressor.quant_nontext_module:
        yield "the option quant_nontext_module"
    if compressor.static_attention_dtype is not None:
        yield "the option static_attention_dtype"
    if str(compressor.static_kv_dtype) not in ("None", "fp8", "torch.float8_e4m3fn"):
        yield f"the option static_kv_dtype={compressor.static_kv_dtype!r}"
    if host.torch.distributed.is_initialized() and host.torch.distributed.get_world_size() > 1:
        yield "data-parallel ranks"
    if any(getattr(module, "is_kv_shared_layer", False) for module in compressor.model.modules()):
        yield "layers that share keys and values (num_kv_shared_layers)"
    if not compressor.need_calib and host.is_quantized_input_module(compressor.model):
        yield "rounding a model that is already quantized without calibration"


def identity_of(host: SimpleNamespace, compressor: Any, blocks: Sequence[str]) -> dict[str, Any]:
    """The identity without the data, which is known only once auto-round has read it."""
    model, calibration = compressor.model, compressor.calibration_context
    settings = {name: getattr(compressor, name) for name in _SETTINGS}
    settings |= {name: getattr(calibration, name) for name in ("batch_size", "nsamples", "seqlen")}
    # Its tokens are left out of the loss.
    settings["pad_token_id"] = getattr(compressor.tokenizer, "pad_token_id", None)
    variables = host.environment_variables.keys() - _NOT_SETTINGS
    described = {
        "algorithms": {
            type(member.config).__name__: _options(member.config)
            for member in compressor.alg_composer.members()
        },
        "settings": settings,
        "formats": [each.get_backend_name() for each in _formats(compressor)],
        "environment": {name: os.environ[name] for name in variables & os.environ.keys()},
        "transformers": importlib.metadata.version("transformers"),
    }
    identity: dict[str, Any] = json.loads(json.dumps(described, default=as_text))
    # A large MoE has too many layers to list.
    layers = json.dumps(compressor.layer_config, default=as_text, sort_keys=True)
    # Each step checks its own weights too, so a change since loading is always noticed.
    inside = tuple(f"{block}." for block in blocks)
    tensors = chain(model.named_parameters(), model.named_buffers())
    outside = ([name, tensor] for name, tensor in tensors if not name.startswith(inside))
    return identity | {
        **loaded_identity(model),
        "layer_config": data_digest(layers),
        "weights": weights_identity(model),
        "weights_outside_blocks": data_digest(outside),
    }


def _formats(compressor: Any) -> list[Any]:
    """The export formats. There are none yet if the script calls `quantize` and saves later."""
    return compressor.formats if isinstance(compressor.formats, list) else []


def _options(config: Any) -> dict[str, Any]:
    options = {name: value for name, value in vars(config).items() if not name.startswith("_")}
    if dataclasses.is_dataclass(scheme := options.get("scheme")):
        options["scheme"] = vars(scheme)
    return options


def _is_plain(value: object) -> bool:
    if isinstance(value, Mapping | list | tuple):
        return all(map(_is_plain, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, int | float | str | None)
