"""Lets a long loop survive being killed.

    with stepkeep.Run("ckpt", steps=layer_names, identity={"bits": 4}) as run:
        run.track(model, strict=True)
        for step in run:
            quantize_in_place(step.module)

Without `Run.track`, stepkeep never touches a model: whatever a step changed in it must be an
artifact, which you install again after a resume.
"""

import importlib as _importlib
from typing import TYPE_CHECKING as _TYPE_CHECKING

from . import usage, workers
from ._artifacts import Artifact, Frozen, Stored
from ._errors import (
    Busy,
    Corrupt,
    DeviceError,
    Error,
    Exists,
    Fenced,
    Foreign,
    InternalError,
    Invalid,
    Mismatch,
    NewerFormat,
    NotFound,
    RankFailed,
    RunWarning,
    Stopped,
    StorageError,
)
from ._events import Event
from ._fork import Fork, fork
from ._loop.adapter_job import Adapter
from ._loop.resharding import split_batches
from ._loop.run import Run
from ._loop.tracker import Tracker
from ._native import VERSION as _VERSION
from ._reader import Snapshot, fingerprint, load
from ._steps import Step, Steps
from ._values.registry import register

__version__: str = _VERSION

__all__ = [
    "Adapter",
    "Artifact",
    "Busy",
    "Corrupt",
    "DeviceError",
    "Error",
    "Event",
    "Exists",
    "Fenced",
    "Foreign",
    "Fork",
    "Frozen",
    "InternalError",
    "Invalid",
    "Mismatch",
    "NewerFormat",
    "NotFound",
    "RankFailed",
    "Run",
    "RunWarning",
    "Snapshot",
    "Step",
    "Steps",
    "Stopped",
    "StorageError",
    "Stored",
    "Tracker",
    "fingerprint",
    "fork",
    "load",
    "register",
    "split_batches",
    "usage",
    "workers",
]

# So that tracebacks show the public names.
_classes: list[type] = [Error, RunWarning, *Error.__subclasses__()]
for _class in _classes:
    if _class.__name__ in __all__:
        _class.__module__ = __name__

# Hidden from type checkers, which would otherwise accept any name in the package.
if not _TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Imports a plug-in at its first use."""
        if name in ("autoround", "gptqmodel", "llmcompressor"):
            return _importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
