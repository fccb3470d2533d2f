"""What a step did to its modules, so that a resume can do the same without tuning.

Tuning rounds the weights in place and leaves scales and zero points as attributes. A layer whose
activations are quantized also gets a wrapper. A *slot* is a parameter, a buffer or an attribute.
"""

import dataclasses
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import stepkeep

from .._plugin import data_digest
from . import _codes

_PLAIN = (type(None), bool, int, float, str)
_ABSENT = object()
_OTHER_WEIGHTS = "from other weights", "load and change the model as the first attempt did"
# A finished layer would be packed by a scheme that it was not rounded to.
_OTHER_SCHEME = "with another scheme", "change only later layers, or fork before this one"


class Modules:
    """The modules of one step. Make it just before the step, then `describe` or `restore`."""

    def __init__(self, host: SimpleNamespace, model: Any, names: Sequence[str]) -> None:
        self._host, self._model, self._names = host, model, names
        self._modules = dict(self._walk())
        self._marks = {
            name: {slot: self._mark(value) for slot, value in _slots(module).items()}
            for name, module in self._modules.items()
        }
        self._source = {
            f"{name}.{slot}": str(self._marks[name][slot])
            for name, module in self._modules.items()
            for slot in (*module._parameters, *module._buffers)
            if _kind(module, slot) != "temporary buffer"
        }
        fields = [field.name for field in dataclasses.fields(host.QuantizationScheme)]
        self._schemes = {
            f"{name}.{field}": str(marks[field])
            for name, marks in self._marks.items()
            for field in fields
            if type(marks.get(field, _ABSENT)) in _PLAIN
        }

    def describe(self) -> tuple[bytes, dict[str, Any], list[str]]:
        """The step's description and its tensors, and the names of what they cannot hold."""
        changes, tensors, unknown = {}, {}, []
        now = dict(self._walk())
        for name, module in self._modules.items():
            change: dict[str, Any] = {"values": {}, "tensors": {}}
            changes[name] = change
            slots = _slots(module)
            change["removed"] = sorted(self._marks[name].keys() - slots.keys())
            holder = now.pop(name, None)
            if type(holder) is self._host.WrapperWALayer and holder.orig_layer is module:
                change["wrapper"] = [holder.enable_torch_compile, str(holder.device)]
                del now[f"{name}.orig_layer"], slots["act_quant_func"]
            elif holder is not module:
                unknown.append(name)
            if self._is_rounded(name) and (codes := _codes.encode(module)) is not None:
                tensors[f"{name}.weight/codes"] = codes
                del slots["weight"]
            for slot, value in slots.items():
                if not self._has_changed(name, slot, value):
                    continue
                if type(value) in _PLAIN:
                    change["values"][slot] = value
                elif type(value) in (self._host.torch.Tensor, self._host.torch.nn.Parameter):
                    tensors[f"{name}.{slot}"] = value.detach()
                    change["tensors"][slot] = [_kind(module, slot), str(value.device)]
                else:
                    unknown.append(f"{name}.{slot}")
        description = {"source": self._source, "schemes": self._schemes, "changes": changes}
        return json.dumps(description).encode(), tensors, [*unknown, *now]

    def restore(
        self,
        description: stepkeep.Stored,
        stored: stepkeep.Stored,
        device_for: Callable[[str], str],
    ) -> None:
        """Raises `Mismatch`, and changes nothing, if the step had other weights or schemes."""
        saved = json.loads(description.read())
        _check_same(saved["source"], self._source, *_OTHER_WEIGHTS)
        _check_same(saved.get("schemes", self._schemes), self._schemes, *_OTHER_SCHEME)
        tensors = stored.tensors()
        for name, change in saved["changes"].items():
            module = self._modules[name]
            for slot in change["removed"]:
                delattr(module, slot)
            for slot, value in change["values"].items():
                setattr(module, slot, value)
            for slot, (kind, device) in change["tensors"].items():
                tensor = tensors.pop(f"{name}.{slot}").to(device_for(device))
                self._set_tensor(module, slot, kind, tensor)
            if (codes := tensors.pop(f"{name}.weight/codes", None)) is not None:
                _codes.decode_into(module, codes)
            if "wrapper" in change:
                compiles, device = change["wrapper"]
                # auto-round also takes a bare index for a device, which names no kind to map.
                self._wrap(name, compiles, device if device.isdigit() else device_for(device))

    @contextmanager
    def undone(self) -> Iterator[None]:
        """Puts back the slots that the body adds, replaces or writes into."""
        before = {module: _slots(module) for module in self._modules.values()}
        copies = [
            (value, value.detach().to("cpu", copy=True))
            for slots in before.values()
            for value in slots.values()
            if isinstance(value, self._host.torch.Tensor)
        ]
        yield
        for tensor, copy in copies:
            tensor.data.copy_(copy)
        for module, slots in before.items():
            for slot in _slots(module).keys() - slots.keys():
                delattr(module, slot)
            for slot, value in slots.items():
                if getattr(module, slot, _ABSENT) is not value:
                    setattr(module, slot, value)

    def _walk(self) -> Iterator[tuple[str, Any]]:
        for name in self._names:
            yield from self._model.get_submodule(name).named_modules(prefix=name)

    def _mark(self, value: object) -> object:
        """A tensor's digest, or any other value. Only its bytes show a write through `.data`."""
        return data_digest(value) if isinstance(value, self._host.torch.Tensor) else value

    def _is_rounded(self, name: str) -> bool:
        return "weight" in self._marks[name] and self._host.check_to_quantized(self._modules[name])

    def _has_changed(self, name: str, slot: str, value: object) -> bool:
        if slot == "weight" and self._is_rounded(name):
            return True
        before, now = self._marks[name].get(slot, _ABSENT), self._mark(value)
        return before is not now and not (type(before) is type(now) is str and before == now)

    def _set_tensor(self, module: Any, slot: str, kind: str, tensor: Any) -> None:
        old: Any = getattr(module, slot, None)
        is_alike = getattr(old, "shape", None) == tensor.shape and old.dtype == tensor.dtype
        if is_alike and _kind(module, slot) == kind != "attribute":
            # As tuning does, so that tied weights stay tied.
            old.data.copy_(tensor)
        elif kind == "parameter":
            setattr(module, slot, self._host.torch.nn.Parameter(tensor, requires_grad=False))
        elif kind == "attribute":
            setattr(module, slot, tensor)
        else:
            module.register_buffer(slot, tensor, persistent=kind == "buffer")

    def _wrap(self, name: str, compiles: bool, device: str) -> None:
        host, layer = self._host, self._modules[name]
        function = host.QUANT_FUNC_WITH_DTYPE[layer.act_data_type]
        layer.act_quant_func = host.compile_func(function, device) if compiles else function
        wrapper = host.WrapperWALayer(layer, enable_torch_compile=compiles, device=device)
        wrapper.global_name = layer.global_name
        self._model.set_submodule(name, wrapper)


def _check_same(saved: Mapping[str, str], now: Mapping[str, str], how: str, advice: str) -> None:
    differences = [
        (name, saved.get(name), now.get(name))
        for name in sorted(saved.keys() | now.keys())
        if saved.get(name) != now.get(name)
    ]
    if differences:
        raise stepkeep.Mismatch(
            f"the checkpoint was made {how}: {differences[0][0]} differs "
            f"({len(differences)} in this layer); {advice}, or use a new root",
            differences,
        )


def _slots(module: Any) -> dict[str, Any]:
    public = {slot: value for slot, value in vars(module).items() if not slot.startswith("_")}
    return {**public, **module._parameters, **module._buffers}


def _kind(module: Any, slot: str) -> str:
    if slot in module._buffers:
        return "temporary buffer" if slot in module._non_persistent_buffers_set else "buffer"
    return "parameter" if slot in module._parameters else "attribute"
