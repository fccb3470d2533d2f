"""The device check. GPTQModel has its devices in the identity, and in its own state."""

import importlib
import re
from typing import Any

import stepkeep

_PHYSICAL = [f"device_topology.visible_cuda.*.{field}" for field in ("uuid", "serial")]
_ALL = [
    "device_topology",
    "quantization.device",
    "quantization.dense_vram_strategy_devices",
    "quantization.moe_vram_strategy_devices",
]


def may_change(device_check: str, is_strict: bool) -> list[str]:
    """The paths of the identity that the run's check and `strict_device_check` let differ."""
    check = re.sub(r"[\s_-]", "", device_check.lower())
    if check == "any":
        return _ALL
    return _PHYSICAL if check == "samemodel" or not is_strict else []


def advice(error: stepkeep.Error) -> str:
    """What to add to the error's message, if it is about the devices."""
    paths = error.differences if isinstance(error, stepkeep.Mismatch) else ()
    is_ours = any(path.startswith(tuple(_ALL)) for path in paths)
    return '\ninstall(device_check="any") accepts other devices' if is_ours else ""


def fit(state: dict[str, Any], execution: Any) -> None:
    """Fits a stored state to this attempt's devices, which GPTQModel insists on."""
    torch = importlib.import_module("torch")
    pool = {"cpu", *execution.execution_device_pools()["quantization"]}
    # These modules are finished, so they need no new device.
    assigned = state["execution"]["module_devices"].items()
    state["execution"]["module_devices"] = {name: on for name, on in assigned if on in pool}
    state["rng"] = state["rng"].cpu()
    if saved := [each.cpu() for each in state["cuda_rng"]]:
        current = torch.cuda.get_rng_state_all()
        state["cuda_rng"] = saved[: len(current)] + current[len(saved) :]
