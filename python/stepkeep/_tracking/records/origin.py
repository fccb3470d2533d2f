"""The model as the first attempt had it, so that a resume notices another model."""

import json
import weakref
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from ..._artifacts import Stored
from ..detection import fingerprints
from ..detection.scan import Scan
from ..diagnostics import Diagnostics, Difference
from ..model import tree
from ..model.slot import REGISTERED
from .record import Holders, StepRecord

_ENOUGH = 5
"""How many differences are worth reading the checkpoint for."""


_UNFINISHED: dict[str, tuple[weakref.ref[Any], bytes]] = {}
"""By root: the model that this process last began a job on, and its origin. A step may fail before
the first commit, and a notebook's cell may then be run again on the same model."""


def begin(root: str, model: Any, live: Scan, diagnostics: Diagnostics) -> bytes:
    """The packed origin for a root that has no commit."""
    model = tree.root(model).module
    earlier, packed = _UNFINISHED.get(root, (lambda: None, b""))
    if earlier() is model and (found := Origin.unpack(packed).differences(live, {}, {}, {})):
        diagnostics.another_model(found)
    _UNFINISHED[root] = weakref.ref(model), Origin.of(live).pack()
    return _UNFINISHED[root][1]


def end(root: str) -> None:
    _UNFINISHED.pop(root, None)


@dataclass(frozen=True)
class Origin:
    classes: dict[str, str]
    slots: dict[str, list[Any]]
    """The layout and the fingerprint of each parameter, buffer and extra state."""

    @classmethod
    def of(cls, scan: Scan) -> Self:
        classes = {path: info.cls for path, info in scan.modules.items()}
        slots = {
            path: [info.layout(), *scan.fingerprints[path]]
            for path, info in scan.infos.items()
            if info.kind in ("parameter", "buffer", "extra")
        }
        return cls(classes, slots)

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        fields = json.loads(zlib.decompress(packed))
        return cls(fields["classes"], fields["slots"])

    def pack(self) -> bytes:
        return zlib.compress(json.dumps(vars(self), separators=(",", ":")).encode(), 1)

    def layout(self, path: str) -> str | None:
        return self.slots[path][0] if path in self.slots else None

    def rebuilt(self, live: Scan, holders: Holders) -> set[str]:
        """The modules that are no longer in their first form, as after a rebuild by hand."""
        modules = {
            path for path, info in live.modules.items() if info.cls != self.classes.get(path)
        }
        for path, record in holders.items():
            if record.entries[path].kind in (*REGISTERED, "gone") and record.is_described:
                info = live.infos.get(path)
                is_kept = info is None or info.kind in ("parameter", "buffer")
                if is_kept and (info and info.layout()) != self.layout(path):
                    modules.add(tree.parent(path))
        return modules

    def differences(
        self,
        live: Scan,
        holders: Holders,
        replaced: Mapping[str, object],
        artifacts: Mapping[str, Stored],
    ) -> list[Difference]:
        """Where the model is neither as it was at first nor as the finished steps left it."""
        now = Origin.of(live)
        found: list[Difference] = [
            (path, self.classes.get(path), now.classes.get(path))
            for path in self.classes | now.classes
            if path not in replaced and self.classes.get(path) != now.classes.get(path)
        ]
        rebuilt, suspects = self.rebuilt(live, holders), []
        for path in self.slots | now.slots:
            if self.layout(path) != now.layout(path):
                if path not in holders and tree.parent(path) not in replaced:
                    found.append((path, self.layout(path), now.layout(path)))
            elif fingerprints.differ(self.slots[path][1:], now.slots[path][1:]):
                held = next((p for p in (path, *live.ties.get(path, ())) if p in holders), None)
                if held is None:
                    found.append((path, "the first values", "other values"))
                elif not tree.lies_in(path, rebuilt):
                    suspects.append((holders[held].position, held, path))

        last: StepRecord | None = None
        for _, held, path in sorted(suspects):
            if len(found) >= _ENOUGH:
                break
            if holders[held] is not last:
                read = (last := holders[held]).reader(artifacts)
            if (entry := last.entries[held]).has_data:
                saved = fingerprints.of_value(read(held), is_extra=entry.kind == "extra")
                if not fingerprints.differ(saved, live.fingerprints[held]):
                    continue
            found.append((path, "the first values", "other values"))
        return sorted(found, key=lambda difference: difference[0])
