"""Lets GPTQModel's `quantize` survive being killed, by running its checkpoints on stepkeep.

    stepkeep.gptqmodel.install()
    model.quantize(calibration, checkpoint=CheckpointConfig(path="ckpt"))

GPTQModel's own adapter still decides what is saved, and a step is one decoder layer. This package
uses only stepkeep's public API.
"""

import os
from collections import UserDict
from functools import partial
from typing import Any

import stepkeep

from .._plugin import check_keywords
from . import _compatibility, _seams
from ._seams import HOST
from ._session import Sessions

__all__ = ["install", "uninstall"]


def install(
    root: str | os.PathLike[str] | None = None, *, allow_unknown: bool = False, **run_keywords: Any
) -> None:
    """Makes `model.quantize(..., checkpoint=CheckpointConfig(...))` use stepkeep.

    A second call replaces the first.

    Args:
        root: The folder for the checkpoints of each `quantize` that names no folder. A script's
            later jobs use `root/job-2` and so on. With it, call `install` before the script draws
            its calibration rows at random.
        allow_unknown: Tries a version, a model type, a method or an option that is untested.
        run_keywords: Keywords for `stepkeep.Run`, except `steps`, `adapter` and `replay`. They win
            over the fields of `CheckpointConfig`.

    Raises:
        stepkeep.Invalid: An argument is not accepted.
        stepkeep.Error: GPTQModel is missing, or is a version that stepkeep cannot work with.
    """
    check_keywords(run_keywords, ("steps", "adapter", "replay"))
    if not isinstance(allow_unknown, bool):
        raise stepkeep.Invalid(f"allow_unknown must be True or False, not {allow_unknown!r}")
    host = _seams.find()
    sessions = Sessions(host, root, run_keywords)
    stepkeep.register(host.InputCache, "gptqmodel.InputCache")
    stepkeep.register(UserDict, "gptqmodel.UserDict", dict, UserDict)
    HOST.patch(
        {
            _seams.QUANTIZE: sessions.wrap_quantize(),
            _seams.VALIDATE: partial(_compatibility.admit, host, allow_unknown),
            _seams.SESSION: sessions.session,
        }
    )


def uninstall() -> None:
    """Undoes `install`, so that GPTQModel uses its own checkpoints. The roots stay on disk."""
    HOST.unpatch()
