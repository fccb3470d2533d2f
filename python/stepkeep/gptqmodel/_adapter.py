"""GPTQModel's own adapter, fitted to a run."""

import copy
import dataclasses
import importlib
from collections import UserDict
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import stepkeep

from .._plugin import loaded_identity
from . import _devices, _source
from ._seams import CHECKPOINTS

_PACKING = ("bits", "group_size", "sym", "desc_act")
"""The settings by which the saved model's config says how to read a module."""


class Adapter:
    """GPTQModel's adapter, which knows artifacts as paths."""

    # It finds its artifacts in the model at each capture, and uses the paths only in place of
    # the files of finished modules, which never change.
    takes_committed_late = True

    def __init__(self, host: SimpleNamespace) -> None:
        self._host, self._inner = host, host.QuantizationCheckpointAdapter()
        self._paths: dict[stepkeep.Stored, Path] = {}

    def bind(self, context: Any) -> dict[str, Any]:
        """Returns the job's identity."""

        def source(model: Any) -> dict[str, str]:
            return _source.digests(Path(model.model_local_path))

        def dumps(inputs: object) -> Any:
            return self._host.ContinuationCodec.dumps(_with_plain_dicts(inputs))

        codec = SimpleNamespace(dumps=dumps)
        with mock.patch.multiple(CHECKPOINTS, _source_identity=source, ContinuationCodec=codec):
            identity: dict[str, Any] = self._inner.bind(context)
        # The first rule that matches a module wins, and GPTQModel's identity sorts the rules.
        if rules := getattr(context.model.quantize_config, "dynamic", None):
            identity["dynamic_order"] = list(rules)
        return identity | loaded_identity(context.model.model)

    def capture(self) -> Any:
        state, artifacts = self._inner.capture()
        return state | {"packing": self._packing(state["specs"])}, artifacts

    def restore(self, state: Any, artifacts: dict[str, stepkeep.Stored]) -> None:
        self._check_packing(state.get("packing", {}))
        _devices.fit(state, self._inner.execution)
        paths, modules = self._as_paths(artifacts), {}

        def empty_module(spec: Any, *, name: str, **keywords: Any) -> Any:
            module = self._host.restore_packed_module(spec, name=name, **keywords)
            _take_float_types(module, paths[name])
            modules[name] = module
            return module

        with mock.patch(f"{CHECKPOINTS}.restore_packed_module", empty_module):
            self._inner.restore(state, paths)
        # As a straight run leaves them, so that the script can call the model before it saves.
        for name, module in modules.items():
            if any(buffer.is_meta for buffer in module.buffers()):
                folder = str(self._inner.offload / name)
                self._host.disk_offload(module, folder, "cpu", offload_buffers=True)

    def committed(self, artifacts: dict[str, stepkeep.Stored]) -> None:
        self._inner.committed(self._as_paths(artifacts))

    def _packing(self, names: Iterable[str]) -> dict[str, str]:
        config = self._inner.model.quantize_config
        return {
            name: ", ".join(
                f"{key}={config.dynamic_get(name, key, getattr(config, key, None))}"
                for key in _PACKING
            )
            for name in names
        }

    def _check_packing(self, saved: Mapping[str, str]) -> None:
        """An allowed change must not make the config misdescribe a finished module."""
        for name, now in self._packing(saved).items():
            if now != saved[name]:
                raise stepkeep.Mismatch(
                    f"{name} is finished with {saved[name]}, and this run has {now}; change only "
                    "later layers, with `dynamic`, or fork before this one",
                    [(name, saved[name], now)],
                )

    def _as_paths(self, artifacts: Mapping[str, stepkeep.Stored]) -> dict[str, Path]:
        known = self._paths
        self._paths = {stored: known.get(stored) or stored.path() for stored in artifacts.values()}
        return {name: self._paths[stored] for name, stored in artifacts.items()}


def _with_plain_dicts(value: Any) -> Any:
    """Gemma 3n and Gemma 4 share keys and values in a `UserDict`, which GPTQModel cannot hash."""
    if type(value) in (dict, UserDict):
        return {key: _with_plain_dicts(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_with_plain_dicts, value))
    if dataclasses.is_dataclass(value):
        value = copy.copy(value)
        vars(value).update(_with_plain_dicts(vars(value)))
    return value


def _take_float_types(module: Any, file: Path) -> None:
    """AWQ packs scales in the model's type, and GPTQModel would only restore them as float16."""
    with importlib.import_module("safetensors").safe_open(file, "pt") as stored:
        for name in stored.keys():  # noqa: SIM118
            empty = getattr(module, name, None)
            if empty is not None and empty.is_floating_point() and empty.ndim:
                setattr(module, name, empty.to(stored.get_slice(name)[:0].dtype))
