"""What a step did to the modules themselves: their classes, hooks and attributes."""

from collections.abc import Iterator, Sequence

from ..detection.metadata import Opaque
from ..detection.scan import Scan, gone
from ..diagnostics import Diagnostics, list_names
from ..model import tree
from ..model.extra_state import ExtraSlot
from . import remade
from .record import StepRecord


class Structure:
    """Notes these changes in a record, and warns of those that a resume cannot load."""

    def __init__(
        self,
        record: StepRecord,
        diagnostics: Diagnostics,
        befores: Sequence[Scan],
        after: Scan,
        *,
        rebuilds: bool,
    ) -> None:
        """What differs only from earlier `befores` is the caller's set-up, which runs again."""
        self._record, self._diagnostics, self._rebuilds = record, diagnostics, rebuilds
        self._befores, self._before, self._after = befores, befores[-1], after

    def note_classes(self) -> set[str]:
        """Returns the modules that are new objects, of whatever class."""
        record, before, after, replaced = self._record, self._before, self._after, set()
        for path, new in after.modules_since(before).items():
            if (old := before.modules.get(path)) is None or old.cls != new.cls:
                record.classes[path] = new.cls
                replaced.add(path)
            elif old.identity != new.identity:
                replaced.add(path)
        record.classes.update(dict.fromkeys(gone(after.modules, before.modules)))
        named = [f"{path} ({cls or 'removed'})" for path, cls in record.classes.items()]
        self._needs_rebuild("classes", "replaced", named)
        return replaced

    def note_hooks(self) -> None:
        for before in self._befores:
            changed = [
                path
                for path, new in self._after.modules_since(before).items()
                if new.hooks != (before.modules[path].hooks if path in before.modules else ())
            ]
            self._leave_to_the_caller([tree.join(path, remade.HOOKS) for path in changed])
        self._needs_rebuild("hooks", "changed the hooks or the forward of", changed)

    def note_attributes(self) -> Iterator[str]:
        """Yields the paths of the attributes that are to be saved."""
        changed: dict[str, dict[str, None]] = {}
        for before in self._befores:
            for owner, names in self._after.changed_attributes(before):
                changed.setdefault(owner, {}).update(dict.fromkeys(names))
        remakes = self._remade_modules()
        for owner in remakes:
            # Whatever the old module had, a rebuild's placeholder may have other values.
            changed.setdefault(owner, {}).update(
                dict.fromkeys(self._after.modules[owner].attributes)
            )
        by_step = dict(self._after.changed_attributes(self._before))
        for owner, all_changed in changed.items():
            has = self._after.modules[owner].attributes
            simple = [name for name in all_changed if type(has.get(name)) is not Opaque]
            if owner not in remakes:
                objects = [name for name in all_changed if name not in simple]
                self._leave_to_the_caller([tree.join(owner, name) for name in objects])
                simple = self._independent_attributes(owner, simple, by_step.get(owner, []))
            yield from (tree.join(owner, name) for name in simple)

    def _remade_modules(self) -> dict[str, None]:
        old = self._before.modules
        return {
            path: None
            for path, new in self._after.modules_since(self._before).items()
            if path in self._record.classes
            or (self._rebuilds and new.identity != old[path].identity)
        }

    def _independent_attributes(
        self, owner: str, simple: list[str], by_step: list[str]
    ) -> list[str]:
        """Leaves out flags that were set along with an unsaved object, since they would mislead."""
        old, new = self._before.modules[owner], self._after.modules[owner]
        extra = tree.join(owner, ExtraSlot.NAME)
        if extra in self._after.infos and self._after.differs_at(extra, self._before):
            # The module's own methods bring its objects back.
            return simple
        objects = [tree.join(owner, name) for name in by_step if name not in simple]
        self._needs_rebuild("attributes", "set", objects)
        hidden = [
            tree.join(owner, name)
            for name, info in new.hidden.items()
            if old.identity == new.identity and info != old.hidden.get(name) and name not in by_step
        ]
        flags = [name for name in simple if name in by_step and name != "training"]
        if not flags or not (hidden or (objects and not self._rebuilds)):
            return simple
        paths = [tree.join(owner, name) for name in flags]
        self._leave_to_the_caller(paths)
        if hidden and not self._rebuilds:
            self._diagnostics.set_with_private(self._record.name, paths, sorted(hidden))
        return [name for name in simple if name not in flags]

    def _leave_to_the_caller(self, paths: list[str]) -> None:
        self._record.remade.update({path: remade.describe(self._after, path) for path in paths})

    def _needs_rebuild(self, kind: str, did: str, paths: list[str]) -> None:
        if paths and not self._rebuilds:
            self._diagnostics.needs_rebuild(kind, self._record.name, f"{did} {list_names(paths)}")
