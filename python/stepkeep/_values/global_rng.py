"""The global random generators."""

import random
import sys
from typing import Any

from .._errors import DeviceError, Error, NewerFormat
from .._tensors import numpy_backend, torch_backend
from .._tensors.torch_backend import DeviceFor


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


def restore(states: dict[str, Any], device_for: DeviceFor | None = None) -> None:
    """Without `device_for`, the devices must be those that the states are from."""
    for name, state in states.items():
        try:
            _restore(name, state, device_for)
        except Exception as error:
            kind = type(error) if isinstance(error, DeviceError | NewerFormat) else Error
            raise kind(
                f"the saved state of the {name} generator cannot be restored: {error}"
            ) from error


def _restore(name: str, state: Any, device_for: DeviceFor | None) -> None:
    if name == "random":
        random.setstate(state)
    elif name == "numpy":
        numpy_backend.require().random.set_state(state)
    elif name == "torch":
        torch_backend.require().set_rng_state(state)
    elif name in ("cuda", "xpu"):
        _restore_on_gpus(name, state, device_for)
    elif name == "mps":
        if device_for is None or device_for("mps:0").startswith("mps"):
            torch_backend.require().mps.set_rng_state(state)
    else:
        raise NewerFormat("this release does not know that generator; upgrade stepkeep")


def _restore_on_gpus(kind: str, states: list[Any], device_for: DeviceFor | None) -> None:
    backend = getattr(torch_backend.require(), kind)
    if device_for is None and backend.device_count() != len(states):
        raise DeviceError(
            f"it is for {len(states)} GPUs, and {backend.device_count()} are visible; "
            'device_check="any" accepts that'
        )
    # Of several that move to one GPU, that GPU's own wins, and otherwise the first.
    sources: dict[int, int] = {}
    for old in range(len(states)):
        new_kind, _, new = (device_for or str)(f"{kind}:{old}").partition(":")
        if new_kind == kind and (int(new or 0) not in sources or new == str(old)):
            sources[int(new or 0)] = old
    for index, old in sources.items():
        # Now, or torch would put it off and let a seed from the set-up code win.
        backend.init()
        backend.set_rng_state(states[old], index)
