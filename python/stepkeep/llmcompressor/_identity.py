"""What must be the same for a resume, and what the plug-in cannot vouch for."""

import importlib.metadata
import json
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import stepkeep

from .._plugin import Jobs, as_text, data_digest, full_name, loaded_identity, weights_identity

_KNOWN_MODIFIERS = {
    "llmcompressor.modifiers.autoround.base.AutoRoundModifier",
    "llmcompressor.modifiers.gptq.base.GPTQModifier",
    "llmcompressor.modifiers.logarithmic_equalization.base.LogarithmicEqualizationModifier",
    "llmcompressor.modifiers.quantization.quantization.base.QuantizationModifier",
    "llmcompressor.modifiers.transform.awq.base.AWQModifier",
    "llmcompressor.modifiers.transform.smoothquant.base.SmoothQuantModifier",
}
_KNOWN_PIPELINES = (None, "independent", "sequential", "datafree", "basic")
_NOT_SETTINGS = {
    # The rows themselves are compared.
    "dataset",
    "dataset_path",
    "dvc_data_repository",
    "raw_kwargs",
    # These change no result, and a job that ran out of memory may need others.
    "overwrite_cache",
    "preprocessing_num_workers",
    "sequential_offload_device",
    "stage_weights_in_pinned_memory",
}


def is_known(modifier: object) -> bool:
    """Whether the modifier is a tested class. A subclass may keep state of its own."""
    return full_name(type(modifier)) in _KNOWN_MODIFIERS


def pipeline_of(host: SimpleNamespace, oneshot: Any) -> str | None:
    name = oneshot.dataset_args.pipeline
    return host.standardize_lookup_name(name) if name else None


def unknown(host: SimpleNamespace, oneshot: Any, modifiers: Sequence[Any]) -> Iterator[str]:
    if pipeline_of(host, oneshot) not in _KNOWN_PIPELINES:
        yield f"the pipeline {oneshot.dataset_args.pipeline!r}"
    if oneshot.dataset_args.layerwise_decompression:
        yield "the option layerwise_decompression"
    for modifier in modifiers:
        if not is_known(modifier):
            yield f"the modifier {type(modifier).__name__}"
        elif (config := getattr(modifier, "resolved_config", None)) is not None:
            used = [config.kv_cache_scheme]
            for scheme in config.config_groups.values():
                used += [scheme.weights, scheme.input_activations, scheme.output_activations]
            for name in (args.observer for args in used if args is not None and args.observer):
                observer = host.Observer.get_value_from_registry(name)
                if not observer.__module__.startswith("llmcompressor.observers."):
                    yield f"the observer {name!r}"


def identity_of(
    host: SimpleNamespace, jobs: Jobs, oneshot: Any, modifiers: Sequence[Any], loader: Any
) -> dict[str, Any]:
    """The identity without the batches, which are known once the first pass has drawn them."""
    model, options = oneshot.model, vars(oneshot.dataset_args)
    settings = {name: value for name, value in options.items() if name not in _NOT_SETTINGS}
    settings["use_eager_attention"] = oneshot.use_eager_attention
    # transformers names the activations between subgraphs, and the others compute the results.
    packages = ["compressed-tensors", "transformers"]
    if any(type(modifier).__name__ == "AutoRoundModifier" for modifier in modifiers):
        packages.append("auto-round")
    described = {
        "recipe": [{type(modifier).__name__: _fields(modifier)} for modifier in modifiers],
        "settings": settings,
        **{package: importlib.metadata.version(package) for package in packages},
    }
    identity: dict[str, Any] = json.loads(json.dumps(described, default=as_text))
    identity |= loaded_identity(model)
    if not host.distributed.is_initialized() or host.distributed.get_rank() == 0:
        identity["weights"] = weights_identity(model)
    # Later passes may draw other rows. Reading any other kind of data set may change it.
    rows = getattr(loader, "dataset", None)
    if isinstance(rows, host.Dataset) and rows.format["type"] != "custom":
        identity["data"] = checked_digest(jobs, rows)
    return identity


def checked_digest(jobs: Jobs, data: object) -> str | None:
    try:
        return data_digest(data)
    except stepkeep.Invalid as error:
        jobs.refuse_unknown([f"the data set ({error})"])
        return None


def _fields(modifier: Any) -> dict[str, Any]:
    """The modifier's settings. Fields that end in an underscore are its progress."""
    return {name: value for name, value in modifier.model_dump().items() if name[-1] != "_"}
