"""What llm-compressor carries from one subgraph to the next, apart from the model's tensors."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from .._plugin import data_digest


class Carried:
    """The state of one pass. Hessians and AWQ's statistics are used up within a subgraph."""

    def __init__(self, host: SimpleNamespace, model: Any, activations: Any = None) -> None:
        """Make it once the pass has attached its observers."""
        self._activations = activations
        modules = model.named_modules()
        self._observers = {name: m for name, m in modules if isinstance(m, host.Observer)}
        modifiers = host.active_session().lifecycle.recipe.modifiers
        self._auto_rounds = [modifier for modifier in modifiers if hasattr(modifier, "_q_input")]

    def capture(self) -> dict[str, Any]:
        return {
            "activations": getattr(self._activations, "batch_intermediates", None),
            "quantized_inputs": [modifier._q_input for modifier in self._auto_rounds],
            # Fused layers, such as NVFP4's gate and up projections, may lie in two subgraphs.
            "observers": {
                name: (observer.get_statistics(), observer.fusion_handler._deletion_called)
                for name, observer in self._observers.items()
                if observer.has_statistics
            },
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        if self._activations is not None:
            self._activations.batch_intermediates = state["activations"]
        for modifier, inputs in zip(self._auto_rounds, state["quantized_inputs"], strict=True):
            modifier._q_input = inputs
        for name, (statistics, is_used) in state["observers"].items():
            vars(self._observers[name]).update(statistics)
            self._observers[name].fusion_handler._deletion_called = is_used


def carries(position: int) -> str:
    """The name of an empty artifact which says that this step left more than activations."""
    return f"carries/{position}"


def grids_of(modules: Mapping[str, Any]) -> dict[str, str]:
    """For each module that is to be quantized: a digest of the bits, the groups and so on."""
    sides, digests, grids = {"weights", "input_activations", "output_activations"}, {}, {}
    for name, module in modules.items():
        if (scheme := getattr(module, "quantization_scheme", None)) is not None:
            if id(scheme) not in digests:
                # An observer chooses the scales, and does not change what they mean.
                unused = {side: {"observer", "observer_kwargs"} for side in sides}
                text = str(scheme.model_dump(include=sides, exclude=unused))
                digests[id(scheme)] = data_digest(text)[:16]
            grids[name] = digests[id(scheme)]
    return grids


def schemes_of(host: SimpleNamespace, modules: Mapping[str, Any]) -> dict[str, str]:
    """For each module that is to be quantized: the format that it is packed in, or `""`."""
    return {
        name: host.CompressionFormat(module.quantization_scheme.format).value
        if getattr(module, "quantization_status", None) == host.QuantizationStatus.COMPRESSED
        else ""
        for name, module in modules.items()
        if hasattr(module, "quantization_scheme")
    }


def set_schemes(host: SimpleNamespace, model: Any, changes: Mapping[str, str | None]) -> None:
    """Marks modules as packed in a format, or for None as ones that AutoRound left unquantized."""
    for name, packed in changes.items():
        module = model.get_submodule(name)
        if packed is None:
            host.clear_quantization(module)
        else:
            module.quantization_scheme.format = host.CompressionFormat(packed)
            module.quantization_status = host.QuantizationStatus.COMPRESSED
