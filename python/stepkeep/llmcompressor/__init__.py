"""Lets llm-compressor's `oneshot` survive being killed.

    stepkeep.llmcompressor.install("ckpt")
    oneshot(model=model, dataset=rows, recipe=recipe)
    model.save_pretrained("out")

llm-compressor goes through the model once for each modifier. Each such *pass* is cut into
*subgraphs*, usually one for each decoder layer, and a step is one subgraph of one pass. A resume
runs every pass again, but with the saved tensors in place of the finished subgraphs' work. This
package uses only stepkeep's public API.
"""

import os
from functools import wraps
from typing import Any

import stepkeep

from .._plugin import Jobs
from . import _seams
from ._job import run_job
from ._seams import HOST

__all__ = ["install", "uninstall"]


def install(
    root: str | os.PathLike[str], *, allow_unknown: bool = False, **run_keywords: Any
) -> None:
    """Makes each later `oneshot` commit after every layer, and resume from `root`.

    Call it before the script draws its calibration rows. A second call replaces the first.

    Args:
        root: The folder for the checkpoints. A script's later jobs use `root/job-2` and so on.
        allow_unknown: Tries a version, a modifier or an option whose state stepkeep does not know.
        run_keywords: Keywords for `stepkeep.Run`, such as `mirror`. The plug-in itself sets
            `steps`, `adapter`, `rng`, `replay`, `reshard` and `per_rank`.

    Raises:
        stepkeep.Invalid: An argument is not accepted.
        stepkeep.Error: llm-compressor is missing, or is a version that stepkeep cannot work with.
    """
    host = _seams.find()
    jobs = Jobs(HOST, root, allow_unknown=allow_unknown, **run_keywords)
    stepkeep.register(host.IntermediateValue, "llmcompressor.IntermediateValue")

    @wraps(host.apply_recipe_modifiers)
    def apply(oneshot: Any, calibration_dataloader: Any, recipe_stage: str | None = None) -> None:
        run_job(host, jobs, oneshot, calibration_dataloader, recipe_stage)

    HOST.patch({_seams.ENTRY: apply})


def uninstall() -> None:
    """Undoes `install`. The root stays on disk."""
    HOST.unpatch()
