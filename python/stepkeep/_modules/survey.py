"""A model at one moment, with no reference to it, and what has changed between two moments."""

import enum
import gc
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from .. import _torch
from . import fingerprints, tensors, tree
from .fingerprints import Batch, Fingerprint
from .offloaders import file_stamp
from .slot import Kind, Slot
from .slots import attributes_of, slots_of

_SCALARS = frozenset({type(None), bool, int, float, str})
_FILE_CLOCK_NS = 2 * 10**9
"""The coarsest clock of a file system. A file this young may change and keep its stamp."""


class Mark(NamedTuple):
    """What a survey notes of a slot, apart from its fingerprint."""

    kind: Kind
    dtype: Any
    shape: Any
    note: str
    """What else belongs to its layout: a subclass, a sharding, or that it has no data."""
    strides: tuple[int, ...] | None
    """None unless it is a plain tensor in memory."""
    place: Any
    """Its device, or one of `OFFLOADED`."""
    address: int
    identity: int
    stamp: object
    """It changes with the tensor's version counter, or with its file."""
    requires_grad: bool = False

    def layout(self) -> str:
        if self.dtype is None or self.note == tensors.NO_DATA:
            return self.note
        return "{} {} {}".format(*_torch.signature(self), self.note).rstrip()


class ModuleMark(NamedTuple):
    cls: str
    identity: int
    hooks: int
    """How many forward hooks it has, with a `forward` of its own counted as one."""
    attributes: dict[str, Any]
    """Of each that is no tensor: a scalar, a `Simple` or an `Opaque`."""


class Simple(NamedTuple):
    """An attribute that can be saved although it is no scalar."""

    text: str


class Opaque(NamedTuple):
    """An attribute that cannot be saved."""

    cls: type
    identity: int


class Survey:
    def __init__(self, model: Any, previous: "Survey | None" = None) -> None:
        """A file that has not changed since `previous` is not read again."""
        _torch.synchronize()
        self.began_ns = time.time_ns()
        self.modules: dict[str, ModuleMark] = {}
        self.marks: dict[str, Mark] = {}
        self.unreadable: dict[str, str] = {}
        """Why the extra state at a path cannot be saved."""
        self.fingerprints: dict[str, Fingerprint] = {}
        with _no_collection():
            slots: dict[str, Slot] = {}
            for node in tree.walk(tree.root(model)):
                attributes = attributes_of(node.module)
                prefix = f"{node.path}." if node.path else ""
                for name, slot in slots_of(node, attributes).items():
                    slots[prefix + name] = slot
                    attributes.pop(name, None)
                self.modules[node.path] = _module_mark(node.module, attributes)
            self._mark(slots, previous)
            self.ties = _ties(self.marks)
            """For each slot that shares memory with others: all of them, in the model's order."""

    def _mark(self, slots: dict[str, Slot], previous: "Survey | None") -> None:
        dense: list[tuple[int, str, int, int, int]] = []
        others: list[tuple[int, str]] = []
        torch, marks = _torch.loaded(), self.marks
        plain_types, strided, cpu = (torch.Tensor, torch.nn.Parameter), torch.strided, "cpu"
        for path, slot in slots.items():
            t = slot.tensor
            # The usual tensor, with as few calls as can be: there may be 50,000.
            if (
                type(slot) is Slot
                and type(t) in plain_types
                and t.is_cpu
                and t.layout is strided
                and t.is_contiguous()
                and (dtype := t.dtype).is_floating_point
                and not (t.is_nested or t.is_neg())
                and (address := t.data_ptr())
                and (size := t.nbytes)
                and not _torch._is_cut(t, size)
            ):
                fields = t.shape, "", t.stride(), cpu, address, id(t), tensors.version(t)
                marks[path] = Mark(slot.kind, dtype, *fields, t.requires_grad)
                dense.append((size, path, address, dtype.itemsize, size // dtype.itemsize))
            elif slot.kind == "extra":
                self._mark_extra_state(path, slot)
            else:
                marks[path] = mark = mark_of(slot)
                size = 0 if mark.note == tensors.NO_DATA else tensors.local(t).numel() * t.itemsize
                others.append((size, path))

        whole = _smallest([row[:2] for row in dense] + others)
        batch = Batch()
        for _, path, address, size, count in dense:
            batch.add_memory(address, size, count, path in whole)
        self.fingerprints.update(zip([row[1] for row in dense], batch.finish(), strict=True))
        self._fingerprint({path: slots[path] for _, path in others}, whole, previous)

    def _mark_extra_state(self, path: str, slot: Slot) -> None:
        try:
            if not (entries := slot.read()):
                return
            self.fingerprints[path] = fingerprints.of_value(entries, is_extra=True)
        except Exception as error:
            # The module's own code may fail in any way, and the model is usable all the same.
            self.unreadable[path] = str(error)
        else:
            self.marks[path] = Mark("extra", None, None, "extra state", None, None, 0, 0, None)

    def _fingerprint(
        self, slots: dict[str, Slot], whole: set[str], previous: "Survey | None"
    ) -> None:
        batch, counts, alive = Batch(), {}, []
        for path, slot in slots.items():
            mark, on_disk = self.marks[path], slot.tensor.is_meta and slot.file() is not None
            if on_disk and previous is not None and previous._still_knows(path, mark):
                self.fingerprints[path] = previous.fingerprints[path]
                continue
            parts = [part for part in tensors.parts(slot.peek()) if part.numel()]
            counts[path] = len(parts)
            for part in parts:
                if slot.tensor.is_meta:
                    # Scattered elements would read most of a file. Its stamp says more.
                    dtype = None if mark.note else mark.dtype
                    batch.add_copy(part, whole=path in whole, scattered=not on_disk, dtype=dtype)
                else:
                    alive.append(part)
                    batch.add(part, whole=path in whole)
        taken = iter(batch.finish())
        for path, count in counts.items():
            self.fingerprints[path] = fingerprints.combine([next(taken) for _ in range(count)])

    def _still_knows(self, path: str, on_disk: Mark) -> bool:
        stamp: Any = on_disk.stamp
        return self.marks.get(path) == on_disk and stamp[0] < self.began_ns - _FILE_CLOCK_NS

    def changed_since(self, before: "Survey") -> list[str]:
        """The slots that may differ, those that are gone last. A move to a device is no change."""
        marks, prints, old_marks, old_prints = (
            self.marks,
            self.fingerprints,
            before.marks,
            before.fingerprints,
        )
        changed = {
            path
            for path, mark in marks.items()
            if (old_marks.get(path) != mark or old_prints[path] != prints[path])
            and self._has_changed(path, before)
        }
        for path, tied in self.ties.items():
            if tied != before.ties.get(path) and not set(tied) <= set(before.ties.get(path, ())):
                changed.add(path)
        for path in before.ties.keys() & marks.keys():
            if (
                self.ties.get(path) != before.ties[path]
                and marks[path][5:8] != old_marks[path][5:8]
            ):
                changed.add(path)
        gone = [path for path in old_marks if path not in marks]
        return [path for path in marks if path in changed] + gone

    def _has_changed(self, path: str, before: "Survey") -> bool:
        new, old = self.marks[path], before.marks.get(path)
        if old is None or new[:4] != old[:4]:
            return True
        prints = self.fingerprints[path], before.fingerprints[path]
        if fingerprints.differ(*prints) or (
            new.strides != old.strides and None not in (new.strides, old.strides)
        ):
            return True
        if fingerprints.are_equal(*prints) or new.note == tensors.NO_DATA:
            return False
        return bool(new.place == old.place and new[:-1] != old[:-1])

    def differs_at(self, path: str, before: "Survey") -> bool:
        """Whether the slot is known to have another layout or other values."""
        if path not in self.marks or path not in before.marks:
            return path in self.marks or path in before.marks
        is_other = fingerprints.differ(self.fingerprints[path], before.fingerprints[path])
        return is_other or self.marks[path][:4] != before.marks[path][:4]

    def geometry(self, tied: list[str]) -> dict[str, tuple[int, str | None]]:
        """For each of these slots: its offset in their memory, and the first that is its object."""
        marks = [self.marks[path] for path in tied]
        start = min(mark.address for mark in marks)
        start -= start % max(mark.dtype.itemsize if mark.address else 1 for mark in marks)
        firsts: dict[int, str] = {}
        return {
            path: (mark.address - start, firsts.setdefault(mark.identity, path))
            for path, mark in zip(tied, marks, strict=True)
        }

    def changed_attributes(self, before: "Survey") -> Iterator[tuple[str, list[str]]]:
        """Each module with the names of its attributes that are new, other or gone."""
        for path, new in self.modules.items():
            old = before.modules.get(path)
            had, has = {} if old is None else old.attributes, new.attributes
            if had == has:
                continue
            is_copy = old is not None and old.identity != new.identity
            names = [
                name
                for name in {**had, **has}
                if _differs(had.get(name, ...), has.get(name, ...), is_copy)
            ]
            if names:
                yield path, names


def mark_of(slot: Slot) -> Mark:
    outer, offloaded_to = slot.tensor, slot.offloaded_to()
    tensor = tensors.local(outer)
    if _torch.loaded().nn.parameter.is_lazy(tensor):
        return Mark(slot.kind, None, None, tensors.NO_DATA, None, "meta", 0, id(outer), None)
    notes, strides, address, identity = [], None, 0, id(outer)
    stamp: object = None
    if offloaded_to is not None and tensor.is_meta:
        if (file := slot.file()) is not None:
            stamp = file_stamp(file)
        # Such a meta tensor may be made anew at any time, unless it is the key to a file.
        identity = identity if hasattr(slot._container(), "index") else 0
    elif not tensors.has_data(tensor):
        notes = [tensors.NO_DATA]
    elif tensors.is_plain(tensor):
        strides, address = tensor.stride(), tensors.address(tensor)
        stamp = tensors.version(tensor), tensors.version(outer)
    else:
        is_subclass = type(tensor).__module__ not in ("torch", "torch.nn.parameter")
        notes = [tree.class_name(type(tensor)) if is_subclass else str(tensor.layout)]
        inner = () if tensor.is_quantized else tensors.parts(tensor)
        stamp = [(part.data_ptr(), tensors.version(part)) for part in inner]
    if tensors.is_sharded(outer) and notes != [tensors.NO_DATA]:
        notes.append(f"of {list(outer.shape)} {list(map(str, outer.placements))}")
    shape = None if tensor.is_nested else tensor.shape
    dtype, place = None if shape is None else tensor.dtype, offloaded_to or str(tensor.device)
    fields = (
        " ".join(notes),
        strides,
        place,
        address,
        identity,
        stamp,
        slot.registered().requires_grad,
    )
    return Mark(slot.kind, dtype, shape, *fields)


def is_simple(value: Any) -> bool:
    """Whether an attribute with this value is saved."""
    torch, kind = _torch.loaded(), type(value)
    if kind in (tuple, list, torch.Size):
        return len(value) <= 4096 and all(map(is_simple, value))
    return kind in _SCALARS or kind is torch.dtype


def _module_mark(module: Any, attributes: dict[str, Any]) -> ModuleMark:
    for name, value in attributes.items():
        if type(value) not in _SCALARS:
            if is_simple(value):
                attributes[name] = Simple(repr(value))
            else:
                attributes[name] = Opaque(type(value), id(value))
    own = vars(module)
    hooks = len(module._forward_hooks) + len(module._forward_pre_hooks)
    # Offloaders and TorchScript set one too, and may leave the class's own behind.
    if "forward" in own and own.keys().isdisjoint(("_hf_hook", "is_staged", "_c")):
        hooks += getattr(own["forward"], "__func__", None) is not type(module).forward
    return ModuleMark(tree.traits(module.__class__).name, id(module), hooks, attributes)


def _differs(old: Any, new: Any, is_copy: bool) -> bool:
    if is_copy and type(old) is type(new) is Opaque and not issubclass(new.cls, enum.Enum):
        # In a copy of a module, every object is another one.
        return bool(old.cls is not new.cls)
    return old is not new and bool(old != new)


def _smallest(sizes: list[tuple[int, str]]) -> set[str]:
    room, paths = fingerprints.WHOLE_BYTES, set()
    for size, path in sorted(sizes, key=lambda row: row[0]):
        if (room := room - size) < 0:
            break
        paths.add(path)
    return paths


def _ties(marks: dict[str, Mark]) -> dict[str, tuple[str, ...]]:
    """Tensors in memory are tied if they overlap, and others if they are one object."""
    by_object: dict[int, list[str]] = {}
    extents = []
    for path, mark in marks.items():
        if mark.address:
            extents.append((mark.address, path))
        elif mark.identity:
            by_object.setdefault(mark.identity, []).append(path)
    groups, reached, lengths = list(by_object.values()), 0, {}
    for address, path in sorted(extents):
        mark = marks[path]
        if (key := (mark.dtype, mark.shape, mark.strides)) not in lengths:
            lengths[key] = tensors.span(mark.shape, mark.strides or ()) * mark.dtype.itemsize
        if address >= reached:
            groups.append([])
        groups[-1].append(path)
        reached = max(reached, address + lengths[key])
    number = {path: n for n, group in enumerate(groups) if len(group) > 1 for path in group}
    ordered: dict[int, list[str]] = {}
    for path in marks if number else ():
        if path in number:
            ordered.setdefault(number[path], []).append(path)
    return {path: group for group in map(tuple, ordered.values()) for path in group}


@contextmanager
def _no_collection() -> Iterator[None]:
    """A survey makes many objects and no garbage, so collections would only triple its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
