"""What must be the same for a resume, and what the plug-in cannot vouch for."""

import importlib.metadata
import json
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import stepkeep

from .._plugin import Jobs, data_digest, weights_identity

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
    """A subclass is not: it may keep state of its own."""
    return _name(type(modifier)) in _KNOWN_MODIFIERS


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
    jobs: Jobs, oneshot: Any, modifiers: Sequence[Any], loader: Any, *, with_weights: bool
) -> dict[str, Any]:
    model, options = oneshot.model, vars(oneshot.dataset_args)
    settings = {name: value for name, value in options.items() if name not in _NOT_SETTINGS}
    settings["use_eager_attention"] = oneshot.use_eager_attention
    config = model.config.to_dict() | {"attention": model.config._attn_implementation}
    # transformers names the activations between subgraphs, and the others compute the results.
    packages = ["compressed-tensors", "transformers"]
    if any(type(modifier).__name__ == "AutoRoundModifier" for modifier in modifiers):
        packages.append("auto-round")
    described = {
        "recipe": [{type(modifier).__name__: _fields(modifier)} for modifier in modifiers],
        "settings": settings,
        "config": {k: v for k, v in config.items() if k != "_name_or_path"},
        **{package: importlib.metadata.version(package) for package in packages},
    }
    identity: dict[str, Any] = json.loads(json.dumps(described, default=_plain))
    if with_weights:
        identity["weights"] = weights_identity(model)
    try:
        identity["data"] = None if loader is None else data_digest(_data(loader))
    except stepkeep.Invalid as error:
        jobs.refuse_unknown([f"the data set ({error})"])
    return identity


def _fields(modifier: Any) -> dict[str, Any]:
    """Those that end in an underscore say how far a modifier has got."""
    return {name: value for name, value in modifier.model_dump().items() if name[-1] != "_"}


def _data(loader: Any) -> Iterator[object]:
    """The data set and not the batches, since each pass may draw others."""
    yield loader.dataset
    for sampler in (loader.sampler, loader.batch_sampler):
        plain = (int, float, str, list, range)
        yield _name(type(sampler))
        yield {k: v for k, v in getattr(sampler, "__dict__", {}).items() if isinstance(v, plain)}
    # One row stands for what the collator does.
    for row in loader.dataset:
        yield loader.collate_fn(row if loader.batch_sampler is None else [row])
        break


def _plain(value: Any) -> object:
    if isinstance(value, set | frozenset):
        return sorted(value)
    if hasattr(value, "__qualname__"):
        return _name(value)
    # What a callable object prints is its address, or a whole tokenizer.
    return _name(type(value)) if callable(value) or " at 0x" in str(value) else str(value)


def _name(thing: Any) -> str:
    return f"{thing.__module__}.{thing.__qualname__}"
