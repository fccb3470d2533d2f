"""What is stored for one step. docs/internals/format.md spells it out."""

import dataclasses
import io
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from ..._artifacts import PRIVATE, Stored
from ..._tensors.torch_backend import DeviceFor
from ..model import serialization, tensors, tree
from ..model.slot import OFFLOADED, Kind

MODULE = "module/"
"""Starts the name of the artifact with the plain tensors of a step's own module."""

ReleasedNotes: TypeAlias = dict[str, dict[str, dict[str, Any]]]
"""All that format version 1 says beyond that artifact: by step and key, `order` and `untied`."""


@dataclass(kw_only=True, slots=True)
class Entry:
    """One slot, or one simple attribute, as a step left it."""

    kind: Kind | Literal["value", "gone"] | None = None
    """None if the step has no description: the slot is then loaded in place, whatever it is."""
    layout: str | None = None
    key: str | None = None
    """A plain tensor's key: in the module's artifact if `own`, else among the other tensors."""
    own: bool = False
    tree: Any = None
    """Any other value."""
    meta: tuple[str, list[int]] | None = None
    """The dtype and the shape of a meta tensor."""
    strides: list[int] | None = None
    requires_grad: bool = False
    place: str | None = None
    moved: bool = False
    """Whether `place` is a step's doing, and not that of the code that loaded the model."""
    tie: str | None = None
    """The same for all entries of a record that share memory."""
    offset: int = 0
    """The offset in the shared memory, in bytes."""
    same_as: str | None = None
    """The first of the tied entries that is the same Python object."""
    sharding: dict[str, Any] | None = None
    leaves_none: bool = False
    """For a slot that is gone: whether its name is still registered, as None."""

    @property
    def has_data(self) -> bool:
        return self.kind not in ("value", "gone") and self.layout != tensors.NO_DATA


_DEFAULTS = dataclasses.asdict(Entry())


@dataclass(kw_only=True)
class StepRecord:
    position: int
    name: str
    """The step's name."""
    path: str
    """The path of the step's module."""
    is_described: bool
    device_for: DeviceFor
    """Gives this attempt's device for each that is read from the checkpoint."""
    entries: dict[str, Entry] = field(default_factory=dict)
    classes: dict[str, str | None] = field(default_factory=dict)
    """The modules whose class the step changed; None for one that it removed."""
    requires_grad: dict[str, bool] = field(default_factory=dict)
    """The slots in which the step changed only `requires_grad`."""
    remade: dict[str, str | None] = field(default_factory=dict)
    """See `remade.py`."""
    needs: set[str] = field(default_factory=set)
    """The classes that must be on torch's safe list."""

    @property
    def module_artifact(self) -> str:
        return MODULE + self.name

    @property
    def description_artifact(self) -> str:
        return f"{PRIVATE}{self.position}.json"

    @property
    def tensors_artifact(self) -> str:
        return f"{PRIVATE}{self.position}"

    def latest_requires_grad(self, holders: "Holders") -> dict[str, bool]:
        """The entries of `requires_grad` for slots that no later step saved."""
        return {
            path: wanted
            for path, wanted in self.requires_grad.items()
            if path not in holders or holders[path].position <= self.position
        }

    def description(self) -> bytes:
        entries = {
            path: {k: v for k, usual in _DEFAULTS.items() if (v := getattr(entry, k)) != usual}
            for path, entry in self.entries.items()
        }
        fields = {
            "classes": self.classes,
            "requires_grad": self.requires_grad,
            "remade": self.remade,
            "needs": sorted(self.needs),
            "entries": entries,
        }
        return json.dumps(fields, separators=(",", ":")).encode()

    def read_description(self, stored: Stored) -> None:
        fields = json.loads(stored.read())
        self.is_described, self.classes, self.needs = True, fields["classes"], set(fields["needs"])
        self.requires_grad, self.remade = fields["requires_grad"], fields.get("remade", {})
        self.entries = {path: Entry(**entry) for path, entry in fields["entries"].items()}
        for entry in self.entries.values():
            if entry.place is not None and entry.place not in OFFLOADED:
                entry.place = self.device_for(entry.place)

    def read_header(self, stored: Stored, module: Any) -> None:
        """Makes the entries of a step with no description, from its module's artifact."""
        is_small = stored.size < 1 << 20
        with io.BytesIO(stored.read()) if is_small else stored.path().open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        for key, row in header.items():
            owner = tree.find(module, tree.parent(key))
            relative = key if owner is None else tree.join(owner.path, tree.leaf(key))
            entry = Entry(layout=f"{row['dtype']} {row['shape']}", key=key, own=True)
            self.entries[tree.join(self.path, relative)] = entry

    def reader(self, artifacts: Mapping[str, Stored]) -> Callable[[str], Any]:
        """Gives the value at a path. An artifact is read at first need, and kept with it."""
        read: dict[str, dict[str, Any]] = {}

        def tensor(key: str, artifact: str = self.tensors_artifact) -> Any:
            if artifact not in read:
                read[artifact] = artifacts[artifact].tensors()
            return read[artifact][key]

        def value(path: str) -> Any:
            if (entry := self.entries[path]).key is None:
                return serialization.from_tree(entry.tree, path, tensor, self.device_for)
            return tensor(entry.key, self.module_artifact) if entry.own else tensor(entry.key)

        return value


Holders: TypeAlias = dict[str, StepRecord]
"""For each path that any step saved, the last record that has it."""
