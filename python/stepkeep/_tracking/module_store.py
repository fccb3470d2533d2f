"""Saves each step's module during a run, and loads the finished steps on a resume."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from .. import _native
from .._artifacts import Stored
from .._errors import Invalid, InvalidArgument, Mismatch
from .._tensors.torch_backend import DeviceFor
from .detection import fingerprints
from .detection.metadata import slot_info
from .detection.scan import Scan
from .diagnostics import NOT_LOADED, Diagnostics, Difference, class_mismatch, list_names, mismatch
from .model import tree
from .model.slot import REGISTERED, Scratch
from .model.slots import slots_of
from .records import checks, remade
from .records.loading import Loader
from .records.origin import Origin, begin, end
from .records.record import Holders, ReleasedNotes, StepRecord
from .records.saving import Saver, check_storable
from .work_ahead import WorkAhead

Private: TypeAlias = list[tuple[str, _native.Artifact | None]]


class Saved(NamedTuple):
    """The changes to a run's artifacts that one step makes."""

    public: dict[str, dict[str, Any]]
    """The module's own artifact, which the caller sees."""
    private: Private


class ModuleStore:
    """Call `restore`, then `absorb_set_up` before the first step, then `save` after each step."""

    def __init__(
        self,
        model: Any,
        names: Sequence[str],
        scratch: Scratch,
        *,
        rebuilds: bool,
        strict: bool,
        device_for: DeviceFor,
        root: str = "",
        works_ahead: bool | None = False,
    ) -> None:
        """`names` are the steps' names. `rebuilds` says whether the caller gave a `rebuild`."""
        if isinstance(model, type) or not callable(getattr(model, "get_submodule", None)):
            raise InvalidArgument(f"track takes a torch.nn.Module, not a {type(model).__name__}")
        self._model, self._names, self._scratch, self._rebuilds = model, names, scratch, rebuilds
        self._paths = {name: tree.step_path(model, name) for name in dict.fromkeys(names)}
        checks.refuse_partitioned(model, set(self._paths.values()))
        self._diagnostics = Diagnostics(strict=strict)
        self._root, self._work_ahead = root, WorkAhead(works_ahead, self._diagnostics)
        self._device_for = device_for
        self._first = self._latest = Scan(model)
        self._befores: list[Scan] = []
        """The scans that the step being saved is compared with."""
        self._next_befores: list[Scan] = []
        self._records: list[StepRecord] = []
        """The records of the steps that earlier attempts finished."""
        self._awaited_classes: dict[str, str | None] = {}
        self._set_up_classes: list[str] = []
        self._saved_position: int | None = None
        self._holders: Holders = {}
        self._with_tensors: dict[int, StepRecord] = {}
        """The records whose other tensors are stored."""
        self._artifacts: Mapping[str, Stored] = {}
        self._released_notes: ReleasedNotes = {}
        self._origin = b""
        self.is_described = False
        """Whether any step has a description, which format version 1 would ignore."""

    def module(self, name: str) -> Any:
        return tree.step_module(self._model, name, self._paths[name])

    def state(self) -> dict[str, Any]:
        """What every commit must keep beside the artifacts."""
        return {"tracked": self._released_notes, "origin": self._origin}

    def restore(
        self,
        cursor: int,
        state: Mapping[str, Any],
        artifacts: Mapping[str, Stored],
        rebuild: Callable[[int], None],
    ) -> None:
        """Loads the first `cursor` steps, after all the checks that can be made without that.

        `rebuild` is called with each one's position before its tensors are loaded.
        """
        if cursor and state.get("changes_only"):
            raise Mismatch(
                "the checkpoint was made without run.track; call run.track_changes(model), as the "
                "first attempt did"
            )
        live, rebuilds = self._first, self._rebuilds
        self._artifacts, self._released_notes = artifacts, state.get("tracked", {})
        self._origin = state.get("origin") or begin(
            self._root, self._model, live, self._diagnostics
        )
        pending = {self._paths[name] for name in self._names[cursor:]}
        check_storable(self._model, live, pending, self._diagnostics)
        if not cursor:
            return
        origin, records = Origin.unpack(self._origin), self._read_records(cursor)
        holders, self._records = self._holders, records
        replaced = {path: cls for record in records for path, cls in record.classes.items()}
        rebuilt = {path for path in replaced if path in live.modules}
        rebuilt = {path for path in rebuilt if live.modules[path].cls != origin.classes.get(path)}
        checks.check_safe_classes(records)
        if not rebuilds and (
            wrong := checks.other_classes(live, origin, replaced, self._diagnostics)
        ):
            if self._diagnostics.strict or not checks.layouts_match(live, holders):
                raise class_mismatch(wrong, rebuilds=False)
            # The code between `track` and the loop may still replace them.
            self._diagnostics.not_rebuilt_yet(wrong)
            self._awaited_classes = replaced
        checked = [record for record in records if record.is_described or not rebuilds]
        checks.check_layouts(live.infos, checked, holders, origin, rebuilt)
        if differences := origin.differences(live, holders, replaced, artifacts):
            self._diagnostics.another_model(differences)

        loader = Loader(self._model, live, self._scratch)
        for record in records:
            if rebuilds:
                rebuild(record.position)
                if not record.is_described:
                    checks.check_layouts(self._infos(record.path), [record], holders, origin, ())
            if record.is_described:
                loader.remove_unsaved(record, holders)
            self._load(loader, record, holders)
            loader.set_requires_grad(record.latest_requires_grad(holders))
        after = Scan(self._model, live)
        if rebuilds:
            self._check_classes(after, replaced)
            self._check_rebuild(live, after)
        if wrong := self._failed_to_load(after, loader):
            # A later step's rebuild may have replaced what an earlier step had saved.
            after = self._reload(after, {path for path, _, _ in wrong})
        self._latest = after

    def absorb_set_up(self) -> None:
        """Takes in what the caller's set-up did between `restore` and the first step."""
        before, live = self._latest, self.check_remade()
        if self._records:
            self._latest = self._undo_set_up(before, live)
            self._next_befores = [self._latest]
        else:
            # It counts as part of the first step, but for the modules that it replaced.
            old, new = before.modules, live.modules
            paths = {p: None for p in old | new if p not in old or p not in new}
            paths |= {p: None for p in old if p in new and old[p].cls != new[p].cls}
            before = (
                before.with_parts_of(live, lambda p: tree.lies_in(p, paths)) if paths else before
            )
            self._latest, self._next_befores = live, [before, live]
            self._set_up_classes = [tree.join(path, remade.CLASS) for path in paths]
        self._first = self._first.without_objects()
        self._work_ahead.note_threads()

    def check_remade(self) -> Scan:
        """Checks that the caller has brought back what `restore` could not."""
        live = Scan(self._model, self._latest)
        if self._awaited_classes:
            self._check_classes(live, self._awaited_classes)
        if wrong := remade.differences(remade.expected(self._records), live):
            self._diagnostics.not_remade(wrong)
        return live

    def _undo_set_up(self, before: Scan, live: Scan) -> Scan:
        """Reloads saved slots that the set-up changed: their saved values include its work."""
        changed = live.changed_since(before)
        own = [path for path in changed if path in self._holders and live.differs_at(path, before)]
        if own := [path for path in own if tree.is_within(path, self._holders[path].path)]:
            message = (
                "{} changed between run.track and the loop, and will be put back as the finished "
                "steps left them; prepare the model before run.track"
            )
            self._diagnostics.not_as_saved(message, own)
        changed += live.changed_values(before)
        if paths := {path for path in changed if path in self._holders}:
            live = self._reload(live, paths)
        noted = self._holders.keys() | {p for record in self._records for p in record.requires_grad}
        wanted = {
            path: before.infos[path].requires_grad
            for path in noted & before.infos.keys() & live.infos.keys()
            if live.infos[path].requires_grad != before.infos[path].requires_grad
        }
        if not wanted:
            return live
        Loader(self._model, live, self._scratch).set_requires_grad(wanted)
        return Scan(self._model, live)

    def save(self, position: int) -> Saved:
        """Makes the step's record. After a failed commit it may be called again for that step."""
        if position != self._saved_position:
            self._befores = self._next_befores
        record, after = self._record(position), Scan(self._model, self._latest)
        record.is_described = self.is_described or bool(self._released_notes)
        if len(self._befores) > 1:
            record.remade = {path: remade.describe(after, path) for path in self._set_up_classes}
        later = {self._paths[name] for name in self._names[position + 1 :]}
        *befores, as_left = self._work_ahead.exclude_later_steps(
            record, later, [*self._befores, after]
        )
        saver = Saver(self._model, record, self._diagnostics, rebuilds=self._rebuilds)
        saver.save(self._first, befores, as_left)
        self._next_befores = [as_left]
        if position + 1 == len(self._names):
            end(self._root)
        return Saved({record.module_artifact: saver.own}, self._keep(record, saver, after))

    def check_reused(self, position: int) -> None:
        """In place of `save`, for a step whose results a fork has: it may only run the model."""
        before, after = self._latest, Scan(self._model, self._latest)
        changed = [path for path in after.changed_since(before) if after.differs_at(path, before)]
        infos = before.infos | after.infos
        if tensors := [path for path in changed if infos[path].kind in REGISTERED]:
            raise Invalid(
                f"the reused step {self._names[position]!r} changed {list_names(tensors)}, though "
                "its results were in place already; do a step's work only `if not step.reused`"
            )
        # The finished steps ran the model too, so what they saved includes such changes.
        if saved := self._holders.keys() & {*changed, *after.changed_values(before)}:
            after = self._reload(after, saved)
        self._latest, self._next_befores = after, [after]

    def _keep(self, record: StepRecord, saver: Saver, after: Scan) -> Private:
        """Makes the record the latest, and drops the tensors that it has made needless."""
        position, name = record.position, record.name
        self._latest, self._saved_position = after, position
        self.is_described = record.is_described
        self._holders.update(dict.fromkeys(record.entries, record))
        self._released_notes = {k: v for k, v in self._released_notes.items() if k != name}
        private: Private = []
        if record.is_described:
            description = _native.Artifact.of_bytes(record.description())
            private.append((record.description_artifact, description))
        if saver.others:
            others = _native.Artifact.of_tensors(list(saver.others.items()))
            private.append((record.tensors_artifact, others))
            self._with_tensors[position] = record
        for old in [r for r in self._with_tensors.values() if not self._is_needed(r)]:
            private.append((self._with_tensors.pop(old.position).tensors_artifact, None))
        return private

    def _record(self, position: int) -> StepRecord:
        name = self._names[position]
        return StepRecord(
            position=position,
            name=name,
            path=self._paths[name],
            is_described=False,
            device_for=self._device_for,
        )

    def _is_needed(self, record: StepRecord) -> bool:
        """Whether any of its other tensors is still the latest for its slot."""
        return any(
            self._holders[path] is record and entry.has_data and not entry.own
            for path, entry in record.entries.items()
        )

    def _read_records(self, cursor: int) -> list[StepRecord]:
        records, artifacts = [self._record(position) for position in range(cursor)], self._artifacts
        last_use = {record.name: record for record in records}
        for record in records:
            if record.module_artifact not in artifacts:
                raise Mismatch(
                    f"the checkpoint was made without run.track: it lacks {record.name!r}, so "
                    "that step's changes to the model cannot be put back; use a new root. Leave "
                    "run.track out only if your own code restores the finished steps"
                )
            if record.description_artifact in artifacts:
                record.read_description(artifacts[record.description_artifact])
                self.is_described = True
            elif last_use[record.name] is record and tree.at(self._model, record.path):
                record.read_header(artifacts[record.module_artifact], self.module(record.name))
            if record.tensors_artifact in artifacts:
                self._with_tensors[record.position] = record
            self._holders.update(dict.fromkeys(record.entries, record))
        return records

    def _infos(self, path: str) -> dict[str, Any]:
        top = tree.at(self._model, path)
        return {
            tree.join(node.path, name): slot_info(slot)
            for node in (() if top is None else tree.walk(top))
            for name, slot in slots_of(node).items()
            if slot.kind != "extra"
        }

    def _load(self, loader: Loader, record: StepRecord, paths: Collection[str]) -> None:
        held = {path for path in record.entries if path in paths and self._holders[path] is record}
        notes = self._released_notes.get(record.name, {})
        loader.load(record, held, record.reader(self._artifacts), notes)

    def _reload(self, live: Scan, paths: Collection[str]) -> Scan:
        """Loads these slots again, and those that are to share their memory."""
        loader, holders = Loader(self._model, live, self._scratch), self._holders
        for _, record in sorted({holders[path].position: holders[path] for path in paths}.items()):
            ties = {record.entries[path].tie for path in paths if holders[path] is record} - {None}
            tied = [path for path, entry in record.entries.items() if entry.tie in ties]
            self._load(loader, record, {*paths, *tied})
        after = Scan(self._model, live)
        wrong = self._failed_to_load(after, loader)
        extra = [path for path, _, _ in wrong if holders[path].entries[path].kind == "extra"]
        if len(extra) < len(wrong):
            raise mismatch(wrong, NOT_LOADED)
        if extra:
            message = (
                "{} was loaded, but the module does not show it; get_extra_state must return what "
                "set_extra_state was given"
            )
            self._diagnostics.not_as_saved(message, extra)
        return after

    def _failed_to_load(self, after: Scan, loader: Loader) -> list[Difference]:
        wrong: list[Difference] = []
        for path, fingerprint in loader.loaded.items():
            entry, info = self._holders[path].entries[path], after.infos.get(path)
            if (layout := None if info is None else info.layout()) != entry.layout:
                wrong.append((path, entry.layout, layout))
            elif fingerprints.differ(fingerprint, after.fingerprints[path]):
                wrong.append((path, "the saved values", "other values"))
        return wrong

    def _check_classes(self, live: Scan, replaced: Mapping[str, str | None]) -> None:
        origin = Origin.unpack(self._origin)
        if wrong := checks.other_classes(live, origin, replaced, self._diagnostics):
            raise class_mismatch(wrong, rebuilds=self._rebuilds)

    def _check_rebuild(self, before: Scan, after: Scan) -> None:
        changed = [
            path
            for path in after.changed_since(before)
            if path in before.infos
            and after.differs_at(path, before)
            and not any(tied in self._holders for tied in before.ties.get(path, (path,)))
        ]
        noted = remade.expected(self._records)
        hooks = [tree.join(path, remade.HOOKS) for path in after.modules_since(before)]
        changed += [
            path
            for path in hooks
            if path not in noted and remade.describe(after, path) != remade.describe(before, path)
        ]
        if changed:
            message = "rebuild changed {}, which no step had changed; repeat only what the step did"
            self._diagnostics.not_as_saved(message, changed)
