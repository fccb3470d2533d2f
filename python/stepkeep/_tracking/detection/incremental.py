"""Carrying over what the last scan noted of the subtrees that have not changed since."""

from itertools import accumulate, count
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, Protocol

from ... import _native
from ..._tensors import torch_backend
from ..model.slots import holds_tensors, is_cache
from ..model.tree import Node, traits
from .fingerprints import Fingerprint
from .metadata import ModuleInfo, SlotInfo


class Results(Protocol):
    """The parts of a `Scan` that are carried over."""

    modules: dict[str, ModuleInfo]
    infos: dict[str, SlotInfo]
    fingerprints: dict[str, Fingerprint]
    whole_up_to: int


class UnchangedSubtrees:
    def __init__(self, model: Any, previous: Results | None) -> None:
        torch = torch_backend.loaded()
        rules = SimpleNamespace(
            is_usual_module=_is_usual_module,
            item_size=_item_size,
            tensors_in=_tensors_in,
            tensor=torch.Tensor,
            plain_tensors=[torch.Tensor, torch.nn.Parameter],
            whole_up_to=0 if previous is None else previous.whole_up_to,
        )
        self._signatures, self._previous = _native.Signatures(model, rules), previous
        if previous is not None:
            # A subtree's modules lie side by side in a scan, and so do its slots.
            self._modules, self._slots = list(previous.modules), list(previous.infos)
            self._positions = dict(zip(self._modules, count()))
            counts = map(attrgetter("slots"), previous.modules.values())
            self._starts = list(accumulate(counts, initial=0))

    def signature(self, node: Node) -> tuple[int, int] | None:
        # An ancestor's hook may hold its tensors.
        return None if node.hook is not None else self._signatures.of(node.module)

    def carry(self, node: Node, into: Results) -> bool:
        """If the subtree has not changed, copies all that was noted of it."""
        old, signature = self._previous, self.signature(node)
        if old is None or signature is None or node.path not in old.modules:
            return False
        if old.modules[node.path].signature != signature:
            return False
        first = self._positions[node.path]
        end = first + signature[1]
        slots = self._slots[self._starts[first] : self._starts[end]]
        _copy(old.modules, into.modules, self._modules[first:end])
        _copy(old.infos, into.infos, slots)
        _copy(old.fingerprints, into.fingerprints, slots)
        return True


def _copy(source: dict[str, Any], target: dict[str, Any], keys: list[str]) -> None:
    target.update(zip(keys, map(source.__getitem__, keys), strict=True))


def _is_usual_module(cls: type) -> bool:
    """Whether such a module is no more than its attributes, parameters, buffers and children."""
    has = traits(cls)
    return not (has.wraps or has.reshards or has.adds_state or has.overrides_state_dict)


def _item_size(dtype: Any) -> int:
    """0 for a dtype whose tensors are more than their bytes."""
    is_usual = not dtype.is_complex and not torch_backend.dtype_name(dtype).startswith("q")
    return int(dtype.itemsize) if is_usual else 0


def _tensors_in(container: Any) -> Any:
    """The tensors that a module computes with, if they can be had without onloading any."""
    if is_cache(container):
        return None if container.keep_onloaded_values else container.offloaded_values
    return container if holds_tensors(container) else None
