"""The ways to give an artifact, and the handle that it comes back as."""

import atexit
import os
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeAlias

from . import _native
from ._arguments import of_type, path_of
from ._errors import Invalid
from ._key_path import KeyPath, check_name, describe, refuse, type_name
from ._tensors import numpy_backend, torch_backend
from ._tensors.allocation import allocate
from ._tensors.streams import Streams

PRIVATE = "__stepkeep__/"
"""Starts the name of an artifact that the package keeps for itself."""

_folders: dict[Path, _native.Stored] = {}
"""Keeps one handle for each folder that `Stored.path` has used. A reader removes its scratch
folder when its last handle is dropped."""
atexit.register(_folders.clear)


class Frozen:
    """A file, given as an artifact, that you will not change or remove until its step is durable.

    It is copied in the background. A plain `Path` is copied before the loop goes on.
    """

    __slots__ = ("path",)

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path_of("a Frozen path", path)).absolute()
        """The file, as an absolute path."""

    def __repr__(self) -> str:
        return f"Frozen({str(self.path)!r})"


class Stored:
    """A handle to a saved artifact. It can be read after the run has ended, too.

    Reading it raises `Corrupt` if the bytes fail their check, and `NotFound` if the root no longer
    holds them.
    """

    __slots__ = ("_handle",)

    def __init__(self, handle: _native.Stored) -> None:
        self._handle = handle

    @property
    def digest(self) -> str:
        """The BLAKE3 digest of the bytes, in hex."""
        return self._handle.digest

    @property
    def size(self) -> int:
        """The number of bytes."""
        return self._handle.size

    def read(self) -> bytes:
        """Returns the bytes, checked against the digest."""
        return self._handle.read()

    def path(self) -> Path:
        """Returns a read-only file with the bytes. A small artifact is first copied into one."""
        path = self._handle.path()
        _folders.setdefault(path.parent, self._handle)
        return path

    def tensors(
        self, framework: Literal["torch", "numpy"] = "torch", device: object = "cpu"
    ) -> dict[str, Any]:
        """Reads a dict of tensors, or a safetensors file. Each tensor is row-major and writable.

        Args:
            framework: `"torch"` for tensors, or `"numpy"` for arrays.
            device: Where torch's tensors go.

        Raises:
            Invalid: The artifact holds no tensors, or the framework lacks one of their dtypes.
            DeviceError: The tensors cannot be moved to `device`.
        """
        if of_type("framework", framework, str) == "torch":
            torch_backend.check_device(device)
            raws = self._handle.tensors(partial(allocate, torch_backend))
            return {name: torch_backend.build(raw, device) for name, raw in raws}
        if framework != "numpy":
            raise Invalid(f'framework must be "torch" or "numpy", not {framework!r}')
        if str(device) != "cpu":
            raise Invalid(f'NumPy works only on the CPU; use "torch" for device={device!r}')
        raws = self._handle.tensors(partial(allocate, numpy_backend))
        return {name: numpy_backend.build(raw) for name, raw in raws}

    def __eq__(self, other: object) -> bool:
        return self.digest == other.digest if isinstance(other, Stored) else NotImplemented

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"<Stored: {self.size} bytes, {self.digest[:16]}>"


Artifact: TypeAlias = (
    bytes | bytearray | memoryview | os.PathLike[str] | Frozen | Stored | Mapping[str, Any]
)
"""What can be saved as an artifact: bytes, a file, a `Stored` handle or a dict of tensors."""


_KINDS = (dict, bytes, bytearray, memoryview, Frozen, Stored, os.PathLike, Mapping)


def wrap(handles: Iterable[tuple[str, _native.Stored]]) -> dict[str, Stored]:
    return {name: Stored(handle) for name, handle in handles}


def check(name: object, value: object) -> None:
    """Refuses what can never be an artifact, without reading it."""
    check_name(of_type("an artifact's name", name, str), "an artifact's name")
    if isinstance(value, os.PathLike):
        path_of(describe(("artifacts", name)), value)
    if not isinstance(value, _KINDS):
        kinds = "give bytes, a Path, a Frozen(path) or a dict of tensors"
        raise refuse(("artifacts", name), f"is a {type_name(value)}; {kinds}")


def to_native(
    artifacts: Mapping[str, Artifact], streams: Streams | None
) -> list[tuple[str, _native.Artifact | None]]:
    """Converts checked artifacts, without a copy where it can. It first waits for accelerators."""
    if any(map(is_mutable, artifacts.values())):
        torch_backend.synchronize()
    return [(name, _convert(name, value, streams)) for name, value in artifacts.items()]


def each_to_native(
    artifacts: Mapping[str, Artifact], streams: Streams | None
) -> list[tuple[str, _native.Artifact | None]]:
    """Checks and converts them one by one, since the mapping may make each only when asked."""
    changes = []
    for name, value in artifacts.items():
        check(name, value)
        changes += to_native({name: value}, streams)
    return changes


def is_mutable(value: Artifact) -> bool:
    return isinstance(value, dict | bytearray | memoryview | Mapping)


def _convert(name: str, value: Artifact, streams: Streams | None) -> _native.Artifact:
    if isinstance(value, Stored):
        return _native.Artifact.of_stored(value._handle)
    if isinstance(value, Frozen):
        return _native.Artifact.of_file(value.path, True)
    if isinstance(value, dict | Mapping):
        tensors = [
            (k, raw_tensor(k, tensor, (("artifacts", name), k), streams))
            for k, tensor in value.items()
        ]
        return _native.Artifact.of_tensors(tensors)
    if isinstance(value, os.PathLike):
        return _native.Artifact.of_file(value, False)
    view = memoryview(value)
    return _native.Artifact.of_bytes(view if view.c_contiguous and view.ndim else view.tobytes())


def raw_tensor(
    key: object, tensor: Any, where: KeyPath, streams: Streams | None = None
) -> _native.RawTensor:
    if not isinstance(key, str):
        raise refuse(where, f"has a {type_name(key)} as its name; use a str")
    check_name(key, "a tensor's name")
    if key == "__metadata__":
        raise refuse(where, "has a name that safetensors reserves; use another")
    raw = _find(tensor, where, streams)
    if raw.dtype == "C128":
        raise refuse(where, "is complex128, which safetensors cannot hold; put it in run.state")
    return raw


def _find(tensor: Any, where: KeyPath, streams: Streams | None) -> _native.RawTensor:
    if (plain := torch_backend.plain(tensor)) is not None:
        return plain
    if torch_backend.is_tensor(tensor):
        found = torch_backend.find(tensor, where)
        return (None if streams is None else streams.of_artifact(found)) or found.raw()
    if not numpy_backend.is_array(tensor):
        advice = "put other values in run.state, or in an artifact of bytes"
        raise refuse(where, f"is a {type_name(tensor)}, not a tensor or an array; {advice}")
    if not numpy_backend.is_plain(tensor):
        why = f"is an array of {tensor.dtype}, which safetensors cannot hold"
        raise refuse(where, f"{why}; convert it, or put it in run.state")
    return numpy_backend.find(tensor, where).raw()
