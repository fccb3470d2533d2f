"""Slots whose tensors an offloader holds. Nothing here imports one that the program has not."""

import os
import sys
import uuid
from pathlib import Path
from typing import Any

from ..._tensors import torch_backend
from . import tensors
from .slot import Kind, Scratch, Slot
from .tree import Node


class MappedSlot(Slot):
    """A tensor in a mapping of an unknown kind that replaces `_parameters` or `_buffers`.

    Each read may give a new copy, so only a meta tensor is kept, and a value is assigned.
    """

    __slots__ = ()

    def __init__(self, module: Any, name: str, kind: Kind) -> None:
        super().__init__(module, name, kind, None)
        if (value := self._container().get(name)) is not None:
            self.tensor = value.detach().to("meta").requires_grad_(value.requires_grad)

    def offloaded_to(self) -> str:
        return "memory"

    def peek(self) -> Any:
        return self._container()[self.name]

    read = peek

    def update(self, value: Any, left_in: str | None, scratch: Scratch) -> None:
        if self.kind == "parameter":
            value = torch_backend.require().nn.Parameter(value, self.tensor.requires_grad)
        self.replace(value, left_in, scratch)


class CacheSlot(Slot):
    """A tensor in an `OffloadCache` of compressed-tensors."""

    __slots__ = ()

    def __init__(self, module: Any, name: str, kind: Kind) -> None:
        super().__init__(module, name, kind, None)
        self.tensor = self._container().offloaded_values.get(name)

    def offloaded_to(self) -> str:
        return "memory" if self.file() is None else "file"

    def file(self) -> str | None:
        return None if (row := self._row()) is None else str(row["safetensors_file"])

    def peek(self) -> Any:
        if (row := self._row()) is None or self._onloaded() is not None:
            return self.read()
        return _map_safetensors(row["safetensors_file"], row["weight_name"])

    def read(self) -> Any:
        if (onloaded := self._onloaded()) is not None:
            return onloaded
        return self.tensor if self._row() is None else self._container().onload(self.tensor)

    def update(self, value: Any, left_in: str | None, scratch: Scratch) -> None:
        cache, dist = self._container(), torch_backend.require().distributed
        if self._row() is None:
            super().update(value, left_in, scratch)
        elif not hasattr(cache, "recv_offload"):
            cache.update_offload(self.tensor, value.contiguous())
        else:
            # The ranks share this file.
            dist.barrier()
            if sys.modules["compressed_tensors.distributed"].is_source_process():
                cache.update_offload(self.tensor, value.contiguous())
            dist.barrier()
        if (onloaded := self._onloaded()) is not None:
            tensors.copy_into(onloaded, value)

    def replace(self, tensor: Any, left_in: str | None, scratch: Scratch) -> Any:
        # Assigning would cast a tensor of the same shape to the old dtype.
        cache = self._container()
        is_placed = tensor.is_meta and tensor in getattr(cache, "index", ())
        cache.offloaded_values[self.name] = placed = tensor if is_placed else cache.offload(tensor)
        self._register()
        return placed

    def remove(self, *, leaves_none: bool = False) -> None:
        # Its file stays, since a tied slot may use it.
        values = self._container().offloaded_values
        if leaves_none:
            values[self.name] = None
        else:
            del values[self.name]

    def bring_back(self) -> None:
        offload = sys.modules["compressed_tensors.offload.module"]
        offload.remove_module_offload(self.module, onload_tensors=True)

    def _row(self) -> Any:
        on_disk = self.tensor is not None and self.tensor.is_meta
        return getattr(self._container(), "index", {}).get(self.tensor) if on_disk else None

    def _onloaded(self) -> Any:
        """The copy that the module computes with while offloading is disabled."""
        return self._container().keep_onloaded_values.get(self.tensor)


class HookSlot(Slot):
    """A tensor in the weights map of an accelerate hook. The module has a meta tensor."""

    __slots__ = ("_key", "_map")

    def __init__(self, node: Node, name: str, kind: Kind) -> None:
        super().__init__(node.module, name, kind, None)
        self._map, self._key = node.hook.weights_map, node.prefix + name
        while hasattr(self._map, "dataset"):
            self._map, self._key = self._map.dataset, self._map.prefix + self._key
        if (placeholder := self._container().get(name)) is None:
            return
        held = self._in_memory().get(self._key)
        # The hook casts a value to the dtype of the meta tensor.
        if held is not None and (held.dtype == placeholder.dtype or not placeholder.is_meta):
            self.tensor = held
        elif held is not None or self._row() is not None:
            self.tensor = placeholder if placeholder.is_meta else placeholder.to("meta")

    def registered(self) -> Any:
        return self._container()[self.name]

    def offloaded_to(self) -> str:
        if (row := self._row()) is None:
            return "memory"
        return "file" if row.get("safetensors_file") else "memmap"

    def file(self) -> str | None:
        if (row := self._row()) is None:
            return None
        return str(row.get("safetensors_file") or Path(self._map.save_folder, f"{self._key}.dat"))

    def peek(self) -> Any:
        if (row := self._row()) is None or not self.tensor.numel():
            return self.read()
        if row.get("safetensors_file"):
            return _map_safetensors(row["safetensors_file"], row.get("weight_name", self._key))
        torch = torch_backend.require()
        dtype = getattr(torch, row["dtype"])
        return torch.from_file(self.file(), size=self.tensor.numel(), dtype=dtype)

    def read(self) -> Any:
        return self._map[self._key].to(self.tensor.dtype) if self.tensor.is_meta else self.tensor

    def update(self, value: Any, left_in: str | None, scratch: Scratch) -> None:
        if self.tensor.is_meta:
            self._store(value, left_in, scratch)
        else:
            super().update(value, left_in, scratch)

    def replace(self, tensor: Any, left_in: str | None, scratch: Scratch) -> Any:
        self._store(tensor if tensor.is_cpu else tensor.cpu(), left_in, scratch)
        placeholder = tensor.detach().to("meta")
        if self.kind == "parameter":
            placeholder = torch_backend.require().nn.Parameter(placeholder, tensor.requires_grad)
        super().replace(placeholder, left_in, scratch)
        return tensor

    def bring_back(self) -> None:
        # An ancestor's hook stays, and takes the values.
        if "_hf_hook" in vars(self.module):
            sys.modules["accelerate.hooks"].remove_hook_from_module(self.module)

    def _store(self, value: Any, left_in: str | None, scratch: Scratch) -> None:
        index = getattr(self._map, "index", None)
        has_disk = bool(index) and tensors.is_plain(value)
        if has_disk and left_in == "memmap" and self._map.save_folder is not None:
            # Only where the step did: later jobs take this folder for the original weights.
            write = sys.modules["accelerate.utils.offload"].offload_weight
            write(value.detach(), self._key, self._map.save_folder, index)
        elif has_disk and left_in != "memory" and (left_in or self._row() is not None):
            file = str(scratch() / f"{uuid.uuid4().hex}.safetensors")
            sys.modules["safetensors.torch"].save_file({"tensor": value.contiguous()}, file)
            self._map.index[self._key] = {"safetensors_file": file, "weight_name": "tensor"}
        else:
            self._in_memory()[self._key] = value
            return
        self._in_memory().pop(self._key, None)
        if self._key not in self._map.all_keys:
            self._map.all_keys.append(self._key)

    def _in_memory(self) -> Any:
        return getattr(self._map, "state_dict", self._map)

    def _row(self) -> Any:
        if self._key in self._in_memory():
            return None
        return getattr(self._map, "index", {}).get(self._key)


class OnloadedSlot(Slot):
    """A tensor with data, where an accelerate hook would keep a meta tensor."""

    __slots__ = ()

    SUFFIX = "@onloaded"

    def replace(self, tensor: Any, left_in: str | None, scratch: Scratch) -> Any:
        if self.name in self.module._parameters:
            tensor = torch_backend.require().nn.Parameter(tensor, tensor.requires_grad)
        return super().replace(tensor, left_in, scratch)

    def remove(self, *, leaves_none: bool = False) -> None:
        placeholder = self.tensor.detach().to("meta").requires_grad_(self.tensor.requires_grad)
        self.replace(placeholder, None, Path)

    def _container(self) -> Any:
        module = self.module
        return module._parameters if self.name in module._parameters else module._buffers


def hook_covers(node: Node, kind: Kind) -> bool:
    if node.hook is None:
        return False
    return kind == "parameter" or (kind == "buffer" and bool(node.hook.offload_buffers))


def file_stamp(file: str) -> tuple[int, ...]:
    """The file's mtime, inode and size, which change when it is written or replaced."""
    status = os.stat(file)
    return status.st_mtime_ns, status.st_ino, status.st_size


def _map_safetensors(file: object, name: str) -> Any:
    with sys.modules["safetensors"].safe_open(file, framework="pt") as opened:
        return opened.get_tensor(name)
