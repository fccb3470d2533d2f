"""A scan describes a model at one moment, without holding it. Two scans give the changes."""

import copy
import gc
import time
from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from itertools import filterfalse
from operator import attrgetter
from typing import Any

from ..._tensors import torch_backend
from ..model import tensors, tree
from ..model.slot import Slot
from ..model.slots import attributes_of, slots_of
from . import fingerprints
from .fingerprints import Batch, Fingerprint
from .incremental import UnchangedSubtrees
from .metadata import ModuleInfo, SlotInfo, attribute_differs, module_info, slot_info

_FILE_CLOCK_NS = 2 * 10**9
"""The coarsest clock of a file system. A file this young may change and keep its stamp."""


class Scan:
    def __init__(self, model: Any, previous: "Scan | None" = None) -> None:
        """Reuses the results of `previous` for unchanged subtrees and files."""
        torch_backend.synchronize()
        self.began_ns = time.time_ns()
        self.modules: dict[str, ModuleInfo] = {}
        self.infos: dict[str, SlotInfo] = {}
        self.unreadable: dict[str, str] = {}
        """Why the extra state at a path cannot be saved."""
        self.fingerprints: dict[str, Fingerprint] = {}
        self._token: object = object()
        self._carried_from = None if previous is None else previous._token
        self._visited: dict[str, ModuleInfo] = {}
        self._visited_slots: dict[str, SlotInfo] = {}
        with _no_collection():
            unchanged, slots = UnchangedSubtrees(model, previous), {}
            for node in tree.walk(tree.root(model), lambda node: unchanged.carry(node, self)):
                slots.update(self._add_module(node, unchanged.signature(node)))
            self.whole_up_to: int = _whole_up_to(self.infos)
            """The size in bytes of the largest tensors that are hashed whole."""
            self._fingerprint(slots, previous)
            self.ties = _ties(self.infos)
            """For each slot that shares memory with others: all of them, in the model's order."""

    def _add_module(self, node: tree.Node, signature: tuple[int, int] | None) -> dict[str, Slot]:
        """Notes one module, and returns its slots that still need a fingerprint."""
        attributes, slots, earlier = attributes_of(node.module), {}, len(self.infos)
        for name, slot in slots_of(node, attributes).items():
            attributes.pop(name, None)
            path = tree.join(node.path, name)
            if slot.kind == "extra":
                self._add_extra_state(path, slot)
            else:
                self.infos[path], slots[path] = slot_info(slot), slot
            if path in self.infos:
                self._visited_slots[path] = self.infos[path]
        info = module_info(node.module, attributes, len(self.infos) - earlier, signature)
        self.modules[node.path] = self._visited[node.path] = info
        return slots

    def _add_extra_state(self, path: str, slot: Slot) -> None:
        try:
            if not (entries := slot.read()):
                return
            self.fingerprints[path] = fingerprints.of_value(entries, is_extra=True)
        except Exception as error:
            # The module's own code may fail in any way, and the model is usable all the same.
            self.unreadable[path] = str(error)
        else:
            self.infos[path] = SlotInfo("extra", None, None, "extra state", None, None, 0, 0, None)

    def _fingerprint(self, slots: dict[str, Slot], previous: "Scan | None") -> None:
        batch, counts = Batch(), {}
        for path, slot in slots.items():
            info, on_disk = self.infos[path], slot.tensor.is_meta and slot.file() is not None
            if on_disk and previous is not None and previous._still_knows(path, info):
                self.fingerprints[path] = previous.fingerprints[path]
                continue
            parts = [part for part in tensors.parts(slot.peek()) if part.numel()]
            counts[path], whole = len(parts), info.size <= self.whole_up_to
            for part in parts:
                if slot.tensor.is_meta:
                    # Scattered elements would read most of a file. Its stamp says more.
                    dtype = None if info.note else info.dtype
                    batch.add_copy(part, whole=whole, scattered=not on_disk, dtype=dtype)
                else:
                    batch.add(part, whole=whole)
        taken = iter(batch.finish())
        for path, count in counts.items():
            self.fingerprints[path] = fingerprints.combine([next(taken) for _ in range(count)])

    def _still_knows(self, path: str, on_disk: SlotInfo) -> bool:
        stamp: Any = on_disk.stamp
        return self.infos.get(path) == on_disk and stamp[0] < self.began_ns - _FILE_CLOCK_NS

    def with_parts_of(self, other: "Scan", is_taken: Callable[[str], bool]) -> "Scan":
        """A copy with the other's modules and slots at some paths. It cannot be a `previous`."""
        mixed = copy.copy(self)
        mixed._token, mixed._carried_from = object(), None
        for name in ("modules", "infos", "fingerprints", "ties"):
            ours, theirs = getattr(self, name), getattr(other, name)
            sources = {path: theirs if is_taken(path) else ours for path in ours | theirs}
            setattr(mixed, name, {p: source[p] for p, source in sources.items() if p in source})
        return mixed

    def without_objects(self) -> "Scan":
        """A copy that has only the slots, and so keeps none of the model's objects alive."""
        bare = copy.copy(self)
        bare.modules, bare._visited = {}, {}
        return bare

    def modules_since(self, before: "Scan") -> dict[str, ModuleInfo]:
        """The modules that may have changed since `before`."""
        return self._visited if self._carried_from is before._token else self.modules

    def infos_since(self, before: "Scan") -> dict[str, SlotInfo]:
        """The slots that may have changed since `before`."""
        return self._visited_slots if self._carried_from is before._token else self.infos

    def changed_since(self, before: "Scan") -> list[str]:
        """The slots that may differ, those that are gone last. A move to a device is no change."""
        infos, old_infos = self.infos, before.infos
        changed = {path for path in self.infos_since(before) if self._has_changed(path, before)}
        for path, tied in self.ties.items():
            if tied != before.ties.get(path) and not set(tied) <= set(before.ties.get(path, ())):
                changed.add(path)
        for path in before.ties.keys() & infos.keys():
            if (
                self.ties.get(path) != before.ties[path]
                and infos[path][5:8] != old_infos[path][5:8]
            ):
                changed.add(path)
        return in_order(infos, changed) + gone(infos, old_infos)

    def _has_changed(self, path: str, before: "Scan") -> bool:
        new, old = self.infos[path], before.infos.get(path)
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

    def differs_at(self, path: str, before: "Scan") -> bool:
        """Whether the slot is known to have another layout or other values."""
        if path not in self.infos or path not in before.infos:
            return path in self.infos or path in before.infos
        is_other = fingerprints.differ(self.fingerprints[path], before.fingerprints[path])
        return is_other or self.infos[path][:4] != before.infos[path][:4]

    def geometry(self, tied: list[str]) -> dict[str, tuple[int, str | None]]:
        """For each of these slots: its offset in their memory, and the first that is its object."""
        infos = [self.infos[path] for path in tied]
        start = min(info.address for info in infos)
        start -= start % max(info.dtype.itemsize if info.address else 1 for info in infos)
        firsts: dict[int, str] = {}
        return {
            path: (info.address - start, firsts.setdefault(info.identity, path))
            for path, info in zip(tied, infos, strict=True)
        }

    def changed_attributes(self, before: "Scan") -> Iterator[tuple[str, list[str]]]:
        """Each module with the names of its attributes that are new, other or gone."""
        for path, new in self.modules_since(before).items():
            old = before.modules.get(path)
            had, has = {} if old is None else old.attributes, new.attributes
            if had == has:
                continue
            is_copy = old is not None and old.identity != new.identity
            names = [
                name
                for name in {**had, **has}
                if attribute_differs(had.get(name, ...), has.get(name, ...), is_copy)
            ]
            if names:
                yield path, names

    def changed_values(self, before: "Scan") -> list[str]:
        """The paths of the attributes that have changed."""
        changed = self.changed_attributes(before)
        return [tree.join(owner, name) for owner, names in changed for name in names]


def gone(new: Mapping[str, object], old: Mapping[str, object]) -> list[str]:
    return list(filterfalse(new.__contains__, old))


def in_order(infos: Mapping[str, object], paths: Container[str]) -> list[str]:
    """The `paths` that are keys of `infos`, in the model's order."""
    return list(filter(paths.__contains__, infos))


def _whole_up_to(infos: dict[str, SlotInfo]) -> int:
    room, largest = fingerprints.WHOLE_BYTES, 0
    for size, count in sorted(Counter(map(attrgetter("size"), infos.values())).items()):
        if (room := room - size * count) < 0:
            break
        largest = size
    return largest


def _ties(infos: dict[str, SlotInfo]) -> dict[str, tuple[str, ...]]:
    """Tensors in memory are tied if they overlap, and others if they are one object."""
    paths, rows = list(infos), list(infos.values())
    addresses = list(map(attrgetter("address"), rows))
    groups: dict[tuple[bool, int], list[int]] = {}
    first = reached = 0
    for index in sorted(range(len(rows)), key=addresses.__getitem__):
        info, address = rows[index], addresses[index]
        if not address:
            if info.identity:
                groups.setdefault((False, info.identity), []).append(index)
        elif address >= reached:
            first, reached = index, address + info.extent
        else:
            groups.setdefault((True, first), [first]).append(index)
            reached = max(reached, address + info.extent)
    tied = (tuple(paths[i] for i in sorted(group)) for group in groups.values() if len(group) > 1)
    return {path: group for group in tied for path in group}


@contextmanager
def _no_collection() -> Iterator[None]:
    """Pauses the garbage collector, which would triple a scan's time and free nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
