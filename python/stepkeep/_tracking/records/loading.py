"""Putting the entries of one record into a model."""

import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

from ..._errors import Mismatch
from ..._tensors import torch_backend
from ..._tensors.layout import dense_strides, span
from ..detection import fingerprints
from ..detection.fingerprints import Fingerprint
from ..detection.metadata import slot_info
from ..detection.scan import Scan
from ..diagnostics import mismatch
from ..model import tensors, tree
from ..model.slot import OFFLOADED, REGISTERED, Scratch, Slot
from ..model.slots import new_slot, slots_of
from .record import Entry, StepRecord


class Loader:
    def __init__(self, model: Any, live: Scan, scratch: Scratch) -> None:
        """`live` is a scan of the model before this loader changes it."""
        self._model, self._live, self._scratch = model, live, scratch
        self.loaded: dict[str, Fingerprint] = {}
        """The fingerprint of each value that was loaded, by path."""
        self._given_data: dict[int, Any] = {}

    def load(
        self,
        record: StepRecord,
        paths: Collection[str],
        read: Callable[[str], Any],
        released_notes: Mapping[str, dict[str, Any]],
    ) -> None:
        entries = {path: entry for path, entry in record.entries.items() if path in paths}
        groups: dict[str, dict[str, Entry]] = defaultdict(dict)
        with torch_backend.require().inference_mode(False), torch_backend.require().no_grad():
            for path, entry in entries.items():
                if entry.kind is None:
                    self._copy(path, read(path), released_notes.get(entry.key or "", {}))
                elif entry.kind in ("gone", "value"):
                    self._set_attribute(path, entry, read)
                elif entry.kind != "extra" and (entry.has_data or entry.meta):
                    groups[entry.tie or path][path] = entry
                    self._end_offloading(path, entry)
            # An onloaded tensor stands where a placeholder goes, so it comes last.
            for group in sorted(groups.values(), key=_is_onloaded):
                self._load_tied(group, read)
            for path, entry in entries.items():
                if entry.kind == "extra":
                    self._load_extra_state(path, read(path))
        self._keep_order(record, entries)

    def set_requires_grad(self, flags: Mapping[str, bool]) -> None:
        for path, wanted in flags.items():
            if (slot := self._slot(path)) is not None:
                slot.set_requires_grad(wanted)

    def remove_unsaved(self, record: StepRecord, saved: Collection[str]) -> None:
        """Removes the slots that a rebuild gave the step's module and the step had removed."""
        if (top := tree.at(self._model, record.path)) is not None:
            for node in tree.walk(top):
                for name, slot in slots_of(node).items():
                    is_ours = slot.kind in (*REGISTERED, "onloaded")
                    if is_ours and tree.join(node.path, name) not in saved:
                        slot.remove(leaves_none=True)

    def _copy(self, path: str, value: Any, note: dict[str, Any]) -> None:
        """Copies a value into its slot, with the order and untying that format version 1 notes."""
        self.loaded[path] = fingerprints.of_value(value)
        if (slot := self._slot(path)) is None:
            raise mismatch([(path, "a tensor", None)], "\nLoad the original model afresh")
        if not note or slot.offloaded_to():
            slot.update(value, None, self._scratch)
            return
        old = slot.tensor
        strides = dense_strides(old.shape, note.get("order") or torch_backend.order(old))
        new = old.detach().new_empty_strided(old.shape, strides)
        tensors.copy_into(new, value)
        if "untied" in note:
            slot.replace(_as_kind(new, slot.kind, old.requires_grad), None, self._scratch)
        else:
            old.data = new

    def _set_attribute(self, path: str, entry: Entry, read: Callable[[str], Any]) -> None:
        # The check of the classes names a module that is missing.
        if tree.at(self._model, tree.parent(path)) is None:
            return
        module, name = self._node(path).module, tree.leaf(path)
        if (slot := self._slot(path)) is not None and slot.kind != "extra":
            slot.remove(leaves_none=entry.leaves_none and slot.kind in REGISTERED)
        if entry.kind == "value":
            vars(module)[name] = read(path)
        else:
            vars(module).pop(name, None)

    def _end_offloading(self, path: str, entry: Entry) -> None:
        if entry.moved and entry.place not in OFFLOADED and (slot := self._slot(path)) is not None:
            slot.bring_back()

    def _load_extra_state(self, path: str, value: Any) -> None:
        self.loaded[path] = fingerprints.of_value(value, is_extra=True)
        # The check after the load names what did not take, whatever the module's code raised.
        with suppress(Exception):
            slot = self._slot(path)
            if slot and fingerprints.of_value(slot.read(), is_extra=True) != self.loaded[path]:
                slot.update(value, None, self._scratch)

    def _load_tied(self, group: dict[str, Entry], read: Callable[[str], Any]) -> None:
        """Loads entries that share memory, or one that shares none."""
        values = {path: read(path) for path, entry in group.items() if entry.has_data}
        self.loaded.update({path: fingerprints.of_value(value) for path, value in values.items()})
        slots = {path: slot for path in group if (slot := self._slot(path)) is not None}
        if self._fits(group, slots):
            for path, slot in slots.items():
                entry = group[path]
                slot.update(values[path], self._left_in(entry), self._scratch)
                slot.set_requires_grad(entry.requires_grad)
            return
        placed: dict[str, Any] = {}
        for path, tensor in self._allocate(group, values, slots).items():
            entry, slot = group[path], slots.get(path)
            if (twin := entry.same_as or path) not in placed:
                tensor = _as_kind(self._shard(path, entry, tensor), entry.kind, entry.requires_grad)
                if (
                    slot is not None
                    and len(group) == 1
                    and self._takes_data(path, slot, entry, tensor)
                ):
                    slot.tensor.requires_grad_(False).data = tensor.data
                    tensor = slot.tensor.requires_grad_(entry.requires_grad)
                    self._given_data[id(tensor)] = tensor
            target = self._target(path, entry, slot)
            placed[twin] = target.replace(
                placed.get(twin, tensor), self._left_in(entry), self._scratch
            )

    def _fits(self, group: dict[str, Entry], slots: dict[str, Slot]) -> bool:
        """Whether the model has just such tensors, tied just so, that can be written in place."""
        live = self._live
        for path, entry in group.items():
            if path not in slots or path not in live.infos or entry.key is None:
                return False
            info = slot_info(slots[path])
            if not (
                (info.kind, info.layout()) == (entry.kind, entry.layout)
                and (info.address, info.identity) == live.infos[path][6:8]
                and set(live.ties.get(path, (path,))) == group.keys()
                and (info.place in OFFLOADED or info.place == self._device(path, entry))
                and (
                    None in (info.strides, entry.strides)
                    or list(info.strides or ()) == entry.strides
                )
            ):
                return False
        saved = {path: (entry.offset, entry.same_as) for path, entry in group.items()}
        return len(group) == 1 or live.geometry(list(group)) == saved

    def _allocate(
        self, group: dict[str, Entry], values: dict[str, Any], slots: dict[str, Slot]
    ) -> dict[str, Any]:
        """New tensors with the values, which lie in one piece of memory as they did."""
        torch, (path, entry) = torch_backend.require(), next(iter(group.items()))
        if entry.meta is not None:
            dtype, shape = entry.meta
            return dict.fromkeys(
                group, torch.empty(shape, dtype=getattr(torch, dtype), device="meta")
            )
        is_offloaded = path in slots and slots[path].offloaded_to() is not None
        device = torch.device("cpu" if is_offloaded else self._device(path, entry))
        try:
            is_as_read = (
                len(group) == 1 and entry.key and entry.strides == list(values[path].stride())
            )
            if entry.strides is None or is_as_read:
                return {p: v if v.device == device else v.to(device) for p, v in values.items()}
            size = max(
                e.offset + span(values[p].shape, e.strides or ()) * values[p].itemsize
                for p, e in group.items()
            )
            storage = torch.empty(size, dtype=torch.uint8, device=device).untyped_storage()
        except (AssertionError, RuntimeError) as error:
            raise torch_backend.cannot_restore(path, device, error) from error
        views = {}
        for path, value in values.items():
            offset, strides = group[path].offset // value.itemsize, group[path].strides
            empty = torch.empty(0, dtype=value.dtype, device=device)
            views[path] = empty.set_(storage, offset, value.shape, strides)
            tensors.copy_into(views[path], value)
        return views

    def _device(self, path: str, entry: Entry) -> str:
        """The tensor's present device, or the saved one if a step moved or added the tensor."""
        info = self._live.infos.get(path)
        if info is not None and not entry.moved and info.place not in ("meta", *OFFLOADED):
            return str(info.place)
        return "cpu" if entry.place is None or entry.place in OFFLOADED else entry.place

    def _left_in(self, entry: Entry) -> str | None:
        # Memory that only the last attempt had is not worth imitating.
        is_known = entry.place in OFFLOADED and (entry.moved or entry.place != "memory")
        return entry.place if is_known else None

    def _takes_data(self, path: str, slot: Slot, entry: Entry, new: Any) -> bool:
        """Whether the tensor can stay the object that an optimizer or a hook may hold."""
        old = slot.tensor
        return (
            type(slot) is Slot
            and slot.kind == entry.kind
            and all(map(tensors.is_plain, (old, new)))
            and old.device == new.device
            and old.is_leaf
            and not old.is_inference()
            and id(old) not in self._given_data
            and not self._is_elsewhere(path, old)
        )

    def _is_elsewhere(self, path: str, tensor: Any) -> bool:
        return any(
            other != path
            and (node := tree.at(self._model, tree.parent(other))) is not None
            and getattr(slots_of(node).get(tree.leaf(other)), "tensor", None) is tensor
            for other in self._paths_by_object.get(id(tensor), ())
        )

    @cached_property
    def _paths_by_object(self) -> dict[int, list[str]]:
        paths = defaultdict(list)
        for path, info in self._live.infos.items():
            paths[info.identity].append(path)
        return paths

    def _target(self, path: str, entry: Entry, slot: Slot | None) -> Slot:
        kind: Any = entry.kind
        if slot is not None and slot.kind == kind and not (entry.meta and slot.offloaded_to()):
            return slot
        node, name = self._node(path), tree.leaf(path)
        if slot is not None:
            slot.remove()
        vars(node.module).pop(name, None)
        for container in (node.module._parameters, node.module._buffers):
            # What is registered as None under another kind would hide the new tensor.
            if isinstance(container, dict) and kind != "onloaded":
                container.pop(name, None)
        return new_slot(node, name, kind, is_offloaded=entry.place in OFFLOADED)

    def _shard(self, path: str, entry: Entry, tensor: Any) -> Any:
        if (sharding := entry.sharding) is None:
            return tensor
        for node in tree.walk(tree.root(self._model)):
            for other in (slot.tensor for slot in slots_of(node).values()):
                if (
                    tensors.is_sharded(other)
                    and other.device_mesh.mesh.tolist() == sharding["mesh"]
                ):
                    api = sys.modules["torch.distributed.tensor"]
                    usual = [api.Replicate(), *map(api.Shard, range(tensor.dim()))]
                    known = {str(placement): placement for placement in (*usual, *other.placements)}
                    if known.keys() >= set(sharding["placements"]):
                        placements = [known[text] for text in sharding["placements"]]
                        shape = torch_backend.require().Size(sharding["shape"])
                        layout = {"shape": shape, "stride": tuple(sharding["strides"])}
                        return api.DTensor.from_local(
                            tensor, other.device_mesh, placements, **layout
                        )
        raise Mismatch(
            f"{path} was saved as a DTensor, and no tensor of this model has its device mesh and "
            "placements; shard the model as the first attempt did"
        )

    def _keep_order(self, record: StepRecord, entries: Mapping[str, Entry]) -> None:
        """Restores the order of `state_dict()`, which changes when a step registers a tensor."""
        names: dict[str, list[str]] = defaultdict(list)
        for path, entry in record.entries.items():
            if entry.kind in REGISTERED and tree.is_within(path, record.path):
                names[tree.parent(path)].append(tree.leaf(path))
        for owner in names.keys() & set(map(tree.parent, entries)):
            module = self._node(tree.join(owner, "tensor")).module
            for container in (module._parameters, module._buffers):
                if isinstance(container := getattr(container, "offloaded_values", container), dict):
                    container.update({n: container.pop(n) for n in names[owner] if n in container})

    def _slot(self, path: str) -> Slot | None:
        return slots_of(self._node(path)).get(tree.leaf(path))

    def _node(self, path: str) -> tree.Node:
        """The module that holds `path`."""
        if (node := tree.at(self._model, tree.parent(path))) is None:
            advice = "\nrebuild(step) must add the modules that its step added"
            raise mismatch([(tree.parent(path), "a module", None)], advice)
        return node


def _is_onloaded(group: dict[str, Entry]) -> bool:
    return any(entry.kind == "onloaded" for entry in group.values())


def _as_kind(tensor: Any, kind: object, requires_grad: bool) -> Any:
    parameter = torch_backend.require().nn.Parameter
    if kind == "parameter" and not isinstance(tensor, parameter):
        return parameter(tensor, requires_grad)
    return tensor if tensor.requires_grad == requires_grad else tensor.requires_grad_(requires_grad)
