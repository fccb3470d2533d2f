"""What a module's `state_dict()` has beyond parameters and buffers."""

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from .slot import Scratch, Slot
from .tree import traits


class ExtraSlot(Slot):
    """All such entries of one module, as a dict."""

    __slots__ = ()

    NAME = "<extra state>"

    def __init__(self, module: Any) -> None:
        super().__init__(module, self.NAME, "extra", None)

    def read(self) -> dict[str, Any]:
        module, deep = self.module, self._is_deep()
        with _no_onloading():
            named = [
                *module.named_parameters(recurse=deep, remove_duplicate=False),
                *module.named_buffers(recurse=deep, remove_duplicate=False),
            ]
            entries = self._entries()
        names, objects = {name for name, _ in named}, {id(tensor) for _, tensor in named}
        return {k: v for k, v in entries.items() if k not in names and id(v) not in objects}

    def update(self, value: Any, left_in: str | None, scratch: Scratch) -> None:
        with _no_onloading():
            # A loader expects all its entries. The parameters are copied onto themselves.
            entries = self._entries()
            entries.update(value)
            if self._is_deep():
                self.module.load_state_dict(entries, strict=False)
            else:
                metadata = {"version": self.module._version}
                self.module._load_from_state_dict(entries, "", metadata, False, [], [], [])

    def _is_deep(self) -> bool:
        """Whether only a whole `state_dict()`, with the children's, shows the entries."""
        return _changes_whole_state_dict(self.module)

    def _entries(self) -> dict[str, Any]:
        if self._is_deep():
            entries: dict[str, Any] = self.module.state_dict(keep_vars=True)
        else:
            self.module._save_to_state_dict(entries := {}, "", True)
        return entries


def may_have_extra_state(module: Any) -> bool:
    return traits(module.__class__).adds_state or _changes_whole_state_dict(module)


def _changes_whole_state_dict(module: Any) -> bool:
    return bool(module._state_dict_hooks) or traits(module.__class__).overrides_state_dict


def _no_onloading() -> AbstractContextManager[object]:
    offload = sys.modules.get("compressed_tensors.offload")
    return nullcontext() if offload is None else offload.disable_onloading()
