"""The global random generators."""

import random
import sys
from typing import Any

from .._errors import Error
from .._tensors import numpy_backend, torch_backend


def capture() -> dict[str, Any]:
    """The states of the generators whose libraries the program has imported."""
    states: dict[str, Any] = {"random": random.getstate()}
    if (numpy_random := sys.modules.get("numpy.random")) is not None:
        states["numpy"] = numpy_random.get_state(legacy=False)
    if (torch := torch_backend.loaded()) is not None:
        states["torch"] = torch.get_rng_state()
        for kind in torch_backend.accelerators():
            backend = getattr(torch, kind)
            states[kind] = backend.get_rng_state() if kind == "mps" else backend.get_rng_state_all()
    return states


def restore(states: dict[str, Any]) -> None:
    for name, state in states.items():
        try:
            _restore(name, state)
        except Exception as error:
            raise Error(
                f"the saved state of the {name} generator cannot be restored: {error}"
            ) from error


def _restore(name: str, state: Any) -> None:
    if name == "random":
        random.setstate(state)
    elif name == "numpy":
        numpy_backend.require().random.set_state(state)
    elif name == "torch":
        torch_backend.require().set_rng_state(state)
    elif name in ("cuda", "xpu"):
        backend = getattr(torch_backend.require(), name)
        if backend.device_count() != len(state):
            raise Error(f"it is for {len(state)} GPUs, and {backend.device_count()} are visible")
        # Now, or torch would put it off and let a seed from the set-up code win.
        backend.init()
        backend.set_rng_state_all(state)
    elif name == "mps":
        torch_backend.require().mps.set_rng_state(state)
    else:
        raise Error("this release does not know that generator")
