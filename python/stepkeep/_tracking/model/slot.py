"""One thing that a module holds, where no offloader is involved."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, TypeAlias

from ..._tensors import torch_backend
from . import tensors

Kind: TypeAlias = Literal["parameter", "buffer", "transient", "attribute", "onloaded", "extra"]
"""A transient buffer is one that `state_dict()` leaves out. An onloaded tensor stands in a module
for a while, in place of the one that accelerate holds."""

REGISTERED = ("parameter", "buffer", "transient")
OFFLOADED = ("memory", "memmap", "file")
"""Where an offloader holds a tensor: in memory, in accelerate's own files, or in safetensors."""

Scratch: TypeAlias = Callable[[], Path]


class Slot:
    """A tensor that lies in its module. Subclasses know where offloaders put theirs."""

    __slots__ = ("kind", "module", "name", "tensor")

    def __init__(self, module: Any, name: str, kind: Kind, tensor: Any) -> None:
        self.module, self.name, self.kind = module, name, kind
        self.tensor = tensor
        """What stands for the value in memory: a meta tensor if it is on disk, None if absent."""

    def offloaded_to(self) -> str | None:
        """One of `OFFLOADED`, or None."""
        return None

    def file(self) -> str | None:
        """The file that holds the value, if it is on disk."""
        return None

    def registered(self) -> Any:
        """The tensor whose `requires_grad` counts."""
        return self.tensor

    def set_requires_grad(self, wanted: bool) -> None:
        if (tensor := self.registered()).requires_grad != wanted and tensor.is_leaf:
            with torch_backend.require().inference_mode(tensor.is_inference()):
                tensor.requires_grad_(wanted)

    def peek(self) -> Any:
        """The value, mapped and not read if it is on disk. Its dtype may be the file's."""
        return self.tensor

    def read(self) -> Any:
        """The value as the module would compute with it."""
        return self.tensor

    def update(self, value: Any, left_in: str | None, scratch: Scratch) -> None:
        """Writes a value of the same layout over the old one.

        `left_in` is where the step left the value, if an offloader has to imitate that.
        """
        tensors.copy_into(tensors.local(self.tensor), value)

    def replace(self, tensor: Any, left_in: str | None, scratch: Scratch) -> Any:
        """Puts another tensor here. Returns what a tied slot must be given."""
        self._container()[self.name] = tensor
        self._register()
        return tensor

    def remove(self, *, leaves_none: bool = False) -> None:
        if leaves_none:
            self._container()[self.name] = None
        else:
            del self._container()[self.name]
            self.module._non_persistent_buffers_set.discard(self.name)
            vars(self.module).get("_keys", {}).pop(self.name, None)

    def bring_back(self) -> None:
        """Ends the offloading of the whole module."""

    def _container(self) -> Any:
        if self.kind == "attribute":
            return vars(self.module)
        return self.module._parameters if self.kind == "parameter" else self.module._buffers

    def _register(self) -> None:
        """Does the rest of what `setattr` would, which offloaders make costly or refuse."""
        module, nn = self.module, torch_backend.require().nn
        if self.kind == "transient":
            module._non_persistent_buffers_set.add(self.name)
        elif self.kind == "buffer":
            module._non_persistent_buffers_set.discard(self.name)
        elif self.kind == "parameter" and isinstance(module, nn.ParameterDict):
            module._keys[self.name] = None
        elif isinstance(module, nn.ParameterList) and self.name.isdigit():
            module._size = max(module._size, int(self.name) + 1)
