"""The forward hooks of a module, and a `forward` that was put in place of its class's."""

from functools import partial
from typing import Any, TypeAlias

Hooks: TypeAlias = tuple[tuple[str, int], ...]
"""Each hook's name, and a number that tells it from others of that name."""

_HARMLESS = "transformers.utils.output_capturing"
"""Its hooks only collect outputs, and it installs them again when they are needed."""
_UNDER_OFFLOADER = {
    "accelerate.hooks": "_old_forward",
    "compressed_tensors.offload.module": "_original_forward_func",
}
"""Where an offloader's `forward` is defined, and where it keeps the one that it calls."""


def hooks_of(module: Any) -> Hooks:
    found = [
        (f"{kind} {_name(hook)}", handle)
        for kind, hooks in (
            ("pre-hook", module._forward_pre_hooks),
            ("hook", module._forward_hooks),
        )
        if hooks
        for handle, hook in hooks.items()
        if _defining_module(hook) != _HARMLESS
    ]
    own = vars(module)
    # TorchScript sets one for its own ends.
    if "forward" in own and "_c" not in own:
        forward = own["forward"]
        for _ in _UNDER_OFFLOADER:
            forward = own.get(_UNDER_OFFLOADER.get(_defining_module(forward), ""), forward)
        if (function := _function(forward)) is not type(module).forward:
            found.append((f"forward {_name(forward)}", id(function)))
    return tuple(found)


def _function(code: Any) -> Any:
    code = code.func if isinstance(code, partial) else code
    return getattr(code, "__func__", code)


def _name(code: Any) -> str:
    return str(getattr(function := _function(code), "__name__", type(function).__name__))


def _defining_module(code: Any) -> str:
    """The Python module that defines `code`. `functools.wraps` can change `__module__`."""
    return str(getattr(_function(code), "__globals__", {}).get("__name__"))
