"""The warnings and errors of `run.track`, for when a resume may differ from a straight run."""

from collections.abc import Iterable, Sequence
from typing import TypeAlias

from .._errors import Invalid, Mismatch, warn

Difference: TypeAlias = tuple[str, str | None, str | None]
"""A path, what the checkpoint has there, and what this run has."""

_REBUILD = "run.track(model, rebuild=fn), where fn(step) makes the same change again"
NOT_LOADED = (
    "\nThey were loaded, but the model does not show them: a hook, a parametrization or an "
    "offloader may give other values. Leave it out, or save these tensors in run.artifacts"
)


class Diagnostics:
    """Warns once of each kind of problem. With `strict`, it raises instead."""

    def __init__(self, *, strict: bool) -> None:
        self.strict = strict
        self._reported: set[str] = set()

    def needs_rebuild(self, kind: str, step: str, did: str) -> None:
        self._report(kind, f"step {step!r} {did}, which a resume cannot load; use {_REBUILD}")

    def set_with_private(self, step: str, public: Sequence[str], hidden: Sequence[str]) -> None:
        self._report(
            "half private",
            f"step {step!r} set {list_names(public)} together with {list_names(hidden)}, which "
            "cannot be saved, so neither is. Fill a cache before run.track, or else use "
            f"{_REBUILD}",
        )

    def worked_ahead(self, step: str, paths: Sequence[str], threads: Sequence[str]) -> None:
        self._report(
            "worked ahead",
            f"{list_names(paths)} changed during the earlier step {step!r}, and other threads "
            f"were running: {list_names(threads)}. stepkeep assumes that they work ahead on a "
            "later step, and saves the change only with that step. If that is right, use "
            "run.track(model, works_ahead=True); if the earlier step made the change, use "
            "works_ahead=False",
        )

    def not_remade(self, differences: Sequence[Difference]) -> None:
        advice = f"\nA resume cannot load hooks, objects or classes; use {_REBUILD}"
        self._differs(str(mismatch(differences, advice)), differences)

    def not_rebuilt_yet(self, differences: Sequence[Difference]) -> None:
        paths = list_names([path for path, _, _ in differences])
        warn(f"the finished steps replaced {paths}; do so before the loop, or use {_REBUILD}")

    def unsaved(self, message: str) -> None:
        self._report("unsaved", message)

    def unreadable(self, path: str, why: str) -> None:
        self._report("unreadable", f"{path} is not saved: {why}")

    def no_data(self, step: str, paths: Sequence[str]) -> None:
        self._report(
            "no data",
            f"step {step!r} left no data in {list_names(paths)}, so none is saved; if an "
            "offloader other than accelerate or compressed-tensors holds it, save it in "
            "run.artifacts",
        )

    def another_model(self, differences: Sequence[Difference]) -> None:
        self._differs(
            "this is not the model that the run began with: it differs in "
            f"{list_names([path for path, _, _ in differences])}. Load the original model "
            "afresh, or use a new root. Tensors that start as torch.empty differ too, so fill "
            "them before track",
            differences,
        )

    def moved_classes(self, differences: Sequence[Difference]) -> None:
        (path, saved, has), *_ = differences
        what = f"{path} was a {saved} and is a {has}"
        advice = "check that you import the same code as the first attempt did"
        self._differs(f"{what}, of the same name in another Python module; {advice}", differences)

    def not_as_saved(self, message: str, paths: Sequence[str]) -> None:
        differences = [(path, "the saved values", "other values") for path in paths]
        self._differs(message.format(list_names(paths)), differences)

    def _differs(self, message: str, differences: Iterable[Difference]) -> None:
        if self.strict:
            raise Mismatch(message, differences)
        warn(message)

    def _report(self, kind: str, message: str) -> None:
        if self.strict:
            raise Invalid(message)
        if kind not in self._reported:
            self._reported.add(kind)
            warn(message)


def mismatch(differences: Sequence[Difference], advice: str = "") -> Mismatch:
    lines = [
        f"\n  {path}: checkpoint has {had or 'nothing'}, this run has {has or 'nothing'}"
        for path, had, has in differences[:100]
    ]
    return Mismatch(
        f"the checkpoint does not match the model:{''.join(lines)}{advice}", differences
    )


def class_mismatch(differences: Sequence[Difference], *, rebuilds: bool) -> Mismatch:
    advice = "rebuild(step) must leave the same classes" if rebuilds else f"use {_REBUILD}"
    return mismatch(differences, f"\nThe finished steps replaced modules: {advice}")


def list_names(names: Sequence[str]) -> str:
    shown = ", ".join(name or "the model" for name in names[:5])
    return shown if len(names) <= 5 else f"{shown} and {len(names) - 5} more"
