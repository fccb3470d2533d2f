"""Lets auto-round survive being killed.

    stepkeep.autoround.install("ckpt")
    AutoRound(model, scheme="W4A16").quantize_and_save("out")

A step tunes one *block*, which is usually a decoder layer, or one layer outside the blocks, such as
`lm_head`. A resume goes through auto-round's whole loop again, with each finished step's saved
result in place of its tuning. So auto-round itself packs and writes every layer, in any format.
A fork with no state also runs those blocks forward, to make their outputs again.
This package uses only stepkeep's public API.
"""

import os
from functools import wraps
from typing import Any

from .._plugin import Jobs
from . import _seams
from ._job import run_job
from ._seams import HOST

__all__ = ["install", "uninstall"]


def install(
    root: str | os.PathLike[str], *, allow_unknown: bool = False, **run_keywords: Any
) -> None:
    """Makes each later `quantize` or `quantize_and_save` commit after every layer, and resume.

    Call it before the script draws its calibration rows. A second call replaces the first.

    Args:
        root: The folder for the checkpoints. A script's later jobs use `root/job-2` and so on.
        allow_unknown: Tries a version, algorithm or option whose state stepkeep does not know.
        run_keywords: Keywords for `stepkeep.Run`, such as `mirror`. The plug-in itself sets
            `steps`, `adapter`, `rng`, `replay`, `reshard` and `per_rank`.

    Raises:
        stepkeep.Invalid: An argument is not accepted.
        stepkeep.Error: auto-round is missing, or is a version that stepkeep cannot work with.
    """
    host = _seams.find()
    others = {seam: HOST.find(seam) for seam in _seams.UNKNOWN_ENTRIES}
    jobs = Jobs(HOST, root, allow_unknown=allow_unknown, **run_keywords)

    @wraps(host.quantize)
    def quantize(compressor: Any) -> Any:
        return run_job(host, jobs, compressor)

    def refusing(seam: str) -> object:
        @wraps(others[seam])
        def entry(compressor: Any) -> Any:
            jobs.refuse_unknown([_seams.UNKNOWN_ENTRIES[seam]])
            return others[seam](compressor)

        return entry

    HOST.patch({_seams.ENTRY: quantize} | {seam: refusing(seam) for seam in others})


def uninstall() -> None:
    """Undoes `install`. The root stays on disk."""
    HOST.unpatch()
