"""Reading a checkpoint without a run, and fingerprinting inputs."""

import os
from collections.abc import Mapping
from functools import partial
from types import MappingProxyType
from typing import Any

from . import _artifacts, _native
from ._arguments import path_of
from ._artifacts import Stored
from ._loop.job import split
from ._steps import Step
from ._tensors import allocation, torch_backend
from ._values import registry
from ._values.decode import Decoder


class Snapshot:
    """One generation of a root, as `load` read it."""

    def __init__(self, loaded: _native.Snapshot, device: object) -> None:
        self.cursor: int = loaded.cursor
        """How many steps were finished."""
        self.steps: tuple[Step, ...] = tuple(Step(*row) for row in loaded.steps)
        """All steps of the job, finished or not."""
        self.finished: bool = self.cursor == len(self.steps)
        """Whether every step was finished."""
        self.identity: dict[str, Any] = loaded.identity
        """The job's identity, reduced to JSON's types."""
        public = (row for row in loaded.artifacts if not row[0].startswith(_artifacts.PRIVATE))
        self.artifacts: Mapping[str, Stored] = MappingProxyType(_artifacts.wrap(public))
        """The artifacts by name."""
        self._unread: _native.UnreadState | None = loaded.state
        self._tree: Any = None
        self._device, self._decoder = device, Decoder(device, partial=True)
        self._state: Any = None
        self._decoded_with: dict[str, registry.Registered] | None = None

    @property
    def state(self) -> Any:
        """The saved `run.state`, which is read at its first use.

        A value whose type is not registered raises `Error` when you use it. The rest is readable.
        """
        may_gain = self._decoder.missing and self._decoded_with != registry.by_name
        if self._decoded_with is None or may_gain:
            torch_backend.check_device(self._device)
            if (unread := self._unread) is not None:
                self._tree, _ = split(unread.read(partial(allocation.allocate, None)))
                self._unread = None
            self._decoder.missing.clear()
            self.state = self._decoder.decode(self._tree, "state")
        return self._state

    @state.setter
    def state(self, state: Any) -> None:
        self._state, self._decoded_with = state, dict(registry.by_name)

    def __repr__(self) -> str:
        return f"<Snapshot: {self.cursor} of {len(self.steps)} steps>"


def load(root: str | os.PathLike[str], device: object = "cpu") -> Snapshot:
    """Reads the newest generation that passes its checks. It writes nothing.

    Args:
        root: The folder with the checkpoints. A run may be using it.
        device: Where the state's torch tensors go, or `None` for where they were. If this machine
            lacks the device, reading `Snapshot.state` raises `DeviceError`.

    Raises:
        NotFound: There is no checkpoint.
        Corrupt: No generation passes its checks.
    """
    return Snapshot(_native.load(path_of("root", root)), device)


def fingerprint(path: str | os.PathLike[str]) -> str:
    """Returns a digest of a file or a folder, such as a model's, to put into an identity.

    Links are followed. Times, permissions and names that begin with a dot are ignored.

    Raises:
        StorageError: The path cannot be read.
    """
    return _native.fingerprint(path_of("path", path))
