"""Runs GPTQModel's checkpoints on stepkeep.

    import stepkeep.gptqmodel

    stepkeep.gptqmodel.install()
    model.quantize(calibration, checkpoint=CheckpointConfig(path="ckpt"))

GPTQModel's own adapter still decides what is saved. This module uses only stepkeep's public API.
"""

import importlib
import inspect
import json
import logging
import signal
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import stepkeep

__all__ = ["install", "uninstall"]

_SEAM = "gptqmodel.looper.gptq_checkpoint"
_NEEDED = {
    _SEAM: ["checkpoint_session", "QuantizationCheckpointAdapter"],
    "gptqmodel.looper.checkpoint": ["CheckpointStopped"],
    "gptqmodel.looper.checkpoint_store": ["CheckpointError", "CheckpointCorrupt"],
    "gptqmodel.looper.input_cache": ["InputCache"],
    "gptqmodel.utils.device_telemetry": ["emit_device_telemetry"],
}
_SET_ELSEWHERE = {"root", "steps", "identity", "adapter", "resume", "interval", "keep_last"}
_PHYSICAL_GPU = [f"device_topology.visible_cuda.*.{field}" for field in ("uuid", "serial")]


def install(**run_keywords: Any) -> None:
    """Makes `model.quantize(..., checkpoint=CheckpointConfig(...))` use stepkeep.

    `run_keywords` go to `stepkeep.Run`, except those that `CheckpointConfig` sets. A second call
    replaces the first.

    Raises:
        stepkeep.Error: GPTQModel is missing, or is a version that has no such checkpoints.
    """
    accepted = inspect.signature(stepkeep.Run).parameters.keys() - _SET_ELSEWHERE
    if refused := sorted(run_keywords.keys() - accepted):
        raise stepkeep.Invalid(f"install does not take {refused}; it takes {sorted(accepted)}")
    # Nothing is opened: this only checks the values now, and not after the model has loaded.
    stepkeep.Run("unused", **run_keywords)
    uninstall()
    theirs = _find()
    stepkeep.register(theirs.InputCache, "gptqmodel.InputCache")
    vars(importlib.import_module(_SEAM))["checkpoint_session"] = _Sessions(theirs, run_keywords)


def uninstall() -> None:
    """Gives GPTQModel its own store back."""
    current = _find().checkpoint_session
    if isinstance(current, _Sessions):
        vars(importlib.import_module(_SEAM))["checkpoint_session"] = (
            current.theirs.checkpoint_session
        )


def _find() -> SimpleNamespace:
    found = SimpleNamespace()
    for module, names in _NEEDED.items():
        for name in names:
            try:
                setattr(found, name, getattr(importlib.import_module(module), name))
            except (ImportError, AttributeError) as error:
                raise stepkeep.Error(
                    f"cannot run GPTQModel on stepkeep: {module}.{name} is missing ({error}); "
                    "gptqmodel 7.7.0 is known to work"
                ) from error
    return found


class _Sessions:
    """Stands in for `checkpoint_session`."""

    def __init__(self, theirs: SimpleNamespace, keywords: dict[str, Any]) -> None:
        self.theirs, self._keywords = theirs, keywords
        # Callers catch GPTQModel's types. Ours keep the quiet exit, and `errno`.
        self._stopped = type("CheckpointStopped", (stepkeep.Stopped, theirs.CheckpointStopped), {})
        self._storage = type("CheckpointError", (stepkeep.StorageError, theirs.CheckpointError), {})

    @contextmanager
    def __call__(self, config: Any, model: Any) -> Iterator[Any]:
        settings = model.quantize_config
        if not settings.offload_to_disk:
            raise ValueError("a checkpoint needs offload_to_disk=True in the quantize config")
        root = Path(config.resolve_path(settings.offload_to_disk_path))
        with ExitStack() as stack:
            if _is_their_root(root):
                message = f"GPTQModel's own store began {root}, and goes on there without stepkeep"
                warnings.warn(message, stepkeep.RunWarning, stacklevel=3)
                yield stack.enter_context(self.theirs.checkpoint_session(config, model))
                return
            stack.enter_context(self.translated())
            adapter = _Adapter(self.theirs.QuantizationCheckpointAdapter())
            if "stop_signals" not in self._keywords:
                stack.enter_context(_own_handlers_set_aside())
            run = stack.enter_context(self._run(root, config, adapter))
            settings.offload_to_disk_path = str(run.scratch)
            yield _Extension(self, run, adapter.inner)

    def _run(self, root: Path, config: Any, adapter: "_Adapter") -> stepkeep.Run:
        # Its adapter saves the generators, and has the devices in its identity.
        keywords: dict[str, Any] = {"stop_signals": ("INT", "TERM"), "rng": False, "devices": {}}
        keywords |= self._keywords
        allowed, listener = keywords.pop("allow_changes", ()), keywords.pop("on_event", None)
        allowed = [allowed] if isinstance(allowed, str) else list(allowed)

        def on_event(event: stepkeep.Event) -> None:
            self._report(event)
            if listener is not None:
                listener(event)

        return stepkeep.Run(
            root,
            adapter=adapter,
            resume=config.resume,
            interval=config.interval,
            keep_last=config.keep_last,
            allow_changes=allowed if config.strict_device_check else allowed + _PHYSICAL_GPU,
            on_event=on_event,
            **keywords,
        )

    def _report(self, event: stepkeep.Event) -> None:
        emit, validated = self.theirs.emit_device_telemetry, "checkpoint_topology_validated"
        # Ours is about no devices at all. The identity's changes say what became of GPTQModel's.
        if event.name == "checkpoint_restore_begin":
            same = not any(
                c["path"].startswith("device_topology.") for c in event.detail["changed"]
            )
            emit(validated, cursor=event.cursor, matched=True, physical_identity_matched=same)
            if not same:
                message = "resuming on other GPUs of the same model: results may not be bit-exact"
                logging.getLogger("stepkeep").warning(message)
        if event.name != validated:
            emit(event.name, cursor=event.cursor, **event.detail)

    @contextmanager
    def translated(self) -> Iterator[None]:
        try:
            yield
        except self.theirs.CheckpointError:
            raise
        except stepkeep.Stopped as error:
            raise self._stopped(error.cursor, error.reason) from None
        except stepkeep.StorageError as error:
            raise self._storage(*error.args) from error
        except stepkeep.Corrupt as error:
            raise self.theirs.CheckpointCorrupt(str(error)) from error
        except stepkeep.Error as error:
            raise self.theirs.CheckpointError(str(error)) from error


@contextmanager
def _own_handlers_set_aside() -> Iterator[None]:
    """GPTQModel replaces a program's handlers while it runs, where a `Run` would call them too."""
    if threading.current_thread() is not threading.main_thread():
        raise ValueError("a checkpointed quantization handles signals, so it needs the main thread")
    usual = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
    with ExitStack() as stack:
        for number, handler in usual.items():
            previous = signal.signal(number, cast(Any, handler))
            stack.callback(signal.signal, number, previous or signal.SIG_DFL)
        yield


def _is_their_root(root: Path) -> bool:
    try:
        current = json.loads((root / "CURRENT").read_bytes())
    except FileNotFoundError:
        # Killed before its first commit.
        return (root / "writer.lock").exists() or any(root.glob("attempt-*"))
    except (OSError, ValueError):
        return False
    return isinstance(current, dict) and {"version", "generations"} <= current.keys()


class _Adapter:
    """GPTQModel's adapter, which knows artifacts as paths."""

    # It finds its artifacts in the model at each capture, and uses the paths only in place of
    # the files of finished modules, which never change.
    takes_committed_late = True

    def __init__(self, inner: Any) -> None:
        self.inner = inner
        self._paths: dict[stepkeep.Stored, Path] = {}

    def capture(self) -> Any:
        return self.inner.capture()

    def restore(self, state: Any, artifacts: dict[str, stepkeep.Stored]) -> None:
        self.inner.restore(state, self._as_paths(artifacts))

    def committed(self, artifacts: dict[str, stepkeep.Stored]) -> None:
        self.inner.committed(self._as_paths(artifacts))

    def _as_paths(self, artifacts: Mapping[str, stepkeep.Stored]) -> dict[str, Path]:
        known = self._paths
        self._paths = {stored: known.get(stored) or stored.path() for stored in artifacts.values()}
        return {name: self._paths[stored] for name, stored in artifacts.items()}


class _Extension:
    """What GPTQModel's looper calls."""

    def __init__(self, sessions: _Sessions, run: stepkeep.Run, adapter: Any) -> None:
        self._sessions, self._run, self._adapter = sessions, run, adapter

    def on_start(self, context: Any) -> int:
        with self._sessions.translated():
            return self._run.start(map(_step, context.plan.steps), self._adapter.bind(context))

    def on_boundary(self, boundary: Any) -> None:
        with self._sessions.translated():
            self._run.boundary(_step(boundary.step), boundary.quiesce)

    def request_stop(self) -> None:
        self._run.request_stop()


def _step(theirs: Any) -> stepkeep.Step:
    return stepkeep.Step(theirs.kind, theirs.index, theirs.name)
