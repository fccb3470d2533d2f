"""Finds state that a loop forgot to save."""

import importlib
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from . import _native
from ._arguments import wrong
from ._errors import Invalid, NotFound
from ._key_path import KeyPath, describe
from ._loop.settings import keeps_every_step
from ._native import Device, RawTensor, Record
from ._tensors import numpy_backend, torch_backend
from ._tracking.model import digests
from ._values import global_rng
from ._values.encode import encode

__all__ = ["check_resume"]


def check_resume(job: Callable[[Path], object]) -> None:
    """Checks that a job resumed at any boundary goes on exactly as an uninterrupted one does.

    `job(root)` must build everything afresh and run to the end, with a `Run` on `root`. It is
    called twice without interruption and then once for each boundary, so give it a few small
    steps. Every call starts with the global random generators as they are now.

    The saved states and artifacts are compared, and so is what `job` returns: anything that a
    state can hold, with torch modules anywhere in it. Return the model, to find changes to it that
    were never saved. Its classes and its whole `state_dict()` are compared, offloaded or not.

    Raises:
        AssertionError: A resumed run differs, the job is not deterministic, or its result cannot
            be compared. The message names the first step that differs, and what differs there.
    """
    if not callable(job):
        raise wrong("job", "a function that takes a root", job)
    if numpy_backend.loaded() is not None:
        # NumPy loads it on first use, which would seed it in the middle of the first run.
        importlib.import_module("numpy.random")
    generators = global_rng.capture()
    results: list[tuple[int, dict[str, object]]] = []

    def attempt(root: Path) -> None:
        cursor = _cursor(root)
        global_rng.restore(generators)
        token = keeps_every_step.set(root)
        try:
            results.append((cursor, _summary(job(root))))
        finally:
            keeps_every_step.reset(token)

    if (problem := _native.check_resume(attempt)) is not None:
        raise AssertionError(problem)
    straight = results[0][1]
    for cursor, other in results[1:]:
        if paths := [path for path in straight | other if straight.get(path) != other.get(path)]:
            which = f"a run resumed at cursor {cursor}" if cursor else "a second straight run"
            cause = "a step changed it without saving it" if cursor else "it is not deterministic"
            raise AssertionError(f"{which} returns another {', '.join(paths[:10])}: {cause}")


def _cursor(root: Path) -> int:
    try:
        return _native.load(root).cursor
    except NotFound:
        return 0


def _summary(result: Any) -> dict[str, object]:
    torch_backend.synchronize()
    try:
        return dict(_leaves(encode(result, "result", other=_reduce, warns=False), "result"))
    except Invalid as error:
        advice = "return the model, or what a state can hold, or None"
        raise AssertionError(f"the job's result cannot be compared: {error} ({advice})") from None


def _reduce(value: Any, where: KeyPath) -> tuple[str, object] | None:
    torch = torch_backend.loaded()
    if torch is not None and isinstance(value, torch.nn.Module):
        return "module", digests.of_model(value, where)
    if torch_backend.is_tensor(value):
        return "tensor", digests.of_tensor(value, where)
    if callable(getattr(value, "state_dict", None)):
        return "state_dict", dict(value.state_dict())
    return None


def _leaves(node: Any, where: KeyPath) -> Iterator[tuple[str, object]]:
    if isinstance(node, Record):
        yield f"the type of {describe(where)}", node.name
        yield from _leaves(node.value, where)
    elif isinstance(node, dict | list | tuple):
        for key, item in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _leaves(item, (where, key))
    elif isinstance(node, RawTensor):
        yield describe(where), (node.dtype, node.shape, node.order, node.digest())
    elif isinstance(node, float):
        yield describe(where), struct.pack("d", node)
    else:
        yield describe(where), (node.tag if isinstance(node, Device) else node,)
