"""The root and the run of each `quantize`."""

import inspect
import json
import logging
import os
import signal
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial, wraps
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import stepkeep

from .._plugin import Jobs
from . import _devices
from ._extension import Extension
from ._seams import HOST


class Sessions:
    """What one `install` sets up."""

    def __init__(
        self, host: SimpleNamespace, root: str | os.PathLike[str] | None, keywords: dict[str, Any]
    ) -> None:
        self._host, self._keywords = host, keywords
        # Callers catch GPTQModel's types. Ours keep the quiet exit, and `errno`.
        self._stopped = type("CheckpointStopped", (stepkeep.Stopped, host.CheckpointStopped), {})
        self._storage = type("CheckpointError", (stepkeep.StorageError, host.CheckpointError), {})
        self._installed = None if root is None else self._jobs_at(root)
        self._jobs: Jobs | None = None
        """What opens the run of the `quantize` in progress, if its first draws are repeated."""

    def _jobs_at(self, root: str | os.PathLike[str]) -> Jobs:
        # `admit` judges the version, job by job.
        return Jobs(HOST, root, allow_unknown=True, mirror=self._keywords.get("mirror"))

    def wrap_quantize(self) -> Callable[..., Any]:
        """Wraps `quantize` to choose the root first: it shuffles rows before opening a session."""
        original = self._host.quantize

        @wraps(original)
        def quantize(model: Any, /, *arguments: Any, **keywords: Any) -> Any:
            call = inspect.signature(original).bind(model, *arguments, **keywords)
            if self._installed is not None and call.arguments.get("checkpoint") is None:
                call.arguments["checkpoint"] = self._host.CheckpointConfig()
            if isinstance(config := call.arguments.get("checkpoint"), self._host.CheckpointConfig):
                with self._translated():
                    self._jobs = self._jobs_for(
                        config, model, call.arguments.get("calibration_sort")
                    )
            try:
                return original(*call.args, **call.kwargs)
            finally:
                self._jobs = None

        return quantize

    def _jobs_for(self, config: Any, model: Any, order: str | None) -> Jobs | None:
        if self._installed is not None and config.path == "auto":
            return self._installed
        if order == "shuffle" and not _is_their_root(root := _root(config, model)):
            return self._jobs_at(root)
        return None

    @contextmanager
    def session(self, config: Any, model: Any) -> Iterator[Any]:
        """Stands in for `checkpoint_session`."""
        settings = model.quantize_config
        if not settings.offload_to_disk:
            raise stepkeep.Invalid("a checkpoint needs offload_to_disk=True in the quantize config")
        with ExitStack() as stack:
            if self._jobs is None and _is_their_root(root := _root(config, model)):
                message = (
                    f"{root} holds a checkpoint of GPTQModel's own store, so this job resumes "
                    "without stepkeep; use a new folder to start again with stepkeep"
                )
                warnings.warn(message, stepkeep.RunWarning, stacklevel=3)
                yield stack.enter_context(self._host.checkpoint_session(config, model))
                return
            if "stop_signals" not in self._keywords:
                stack.enter_context(_own_handlers_set_aside())
            stack.enter_context(self._translated())
            open_run = partial(self._opener(config, model), **self._run_keywords(config))
            extension = stack.enter_context(Extension(self._host, open_run, self._translated))
            settings.offload_to_disk_path = str(extension.run.scratch)
            yield extension

    def _opener(
        self, config: Any, model: Any
    ) -> Callable[..., AbstractContextManager[stepkeep.Run]]:
        if self._jobs is not None:
            # By these, a job that is called again after an error differs from the next job.
            known_early = {
                "quantization": self._host.checkpoint_quantization_identity(model.quantize_config),
                "source": model.model_local_path,
            }
            return partial(self._jobs.run, None, known_early)
        own = {"script": self._keywords["identity"]} if "identity" in self._keywords else {}
        whole = own | {HOST.distribution: HOST.version}
        return partial(stepkeep.Run, _root(config, model), identity=whole)

    def _run_keywords(self, config: Any) -> dict[str, Any]:
        # Its adapter saves the generators, and has the devices in its identity.
        keywords: dict[str, Any] = {"stop_signals": ("INT", "TERM"), "rng": False, "devices": {}}
        keywords |= {name: getattr(config, name) for name in ("resume", "interval", "keep_last")}
        keywords |= self._keywords
        if self._jobs is None:
            keywords.pop("identity", None)
        allowed, listener = keywords.get("allow_changes", ()), keywords.get("on_event")
        allowed = [allowed] if isinstance(allowed, str) else list(allowed)
        check = keywords.get("device_check", "strict")
        allowed += _devices.may_change(check, config.strict_device_check)

        def on_event(event: stepkeep.Event) -> None:
            self._report(event)
            if listener is not None:
                listener(event)

        return keywords | {"allow_changes": allowed, "on_event": on_event}

    def _report(self, event: stepkeep.Event) -> None:
        emit, validated = self._host.emit_device_telemetry, "checkpoint_topology_validated"
        # Ours is about no devices at all. The identity's changes say what became of GPTQModel's.
        if event.name == "checkpoint_restore_begin":
            same = not any(
                c["path"].startswith("device_topology.") for c in event.detail["changed"]
            )
            emit(validated, cursor=event.cursor, matched=True, physical_identity_matched=same)
            if not same:
                message = "resuming on other devices: results may not be bit-exact"
                logging.getLogger("stepkeep").warning(message)
        if event.name != validated:
            emit(event.name, cursor=event.cursor, **event.detail)

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except self._host.CheckpointError:
            raise
        except stepkeep.Stopped as error:
            raise self._stopped(error.cursor, error.reason) from None
        except stepkeep.StorageError as error:
            raise self._storage(*error.args) from error
        except stepkeep.Corrupt as error:
            raise self._host.CheckpointCorrupt(str(error)) from error
        except stepkeep.Error as error:
            raise self._host.CheckpointError(f"{error}{_devices.advice(error)}") from error


def _root(config: Any, model: Any) -> Path:
    return Path(config.resolve_path(model.quantize_config.offload_to_disk_path))


@contextmanager
def _own_handlers_set_aside() -> Iterator[None]:
    """GPTQModel replaces a program's handlers while it runs, where a `Run` would call them too."""
    if threading.current_thread() is not threading.main_thread():
        raise stepkeep.Invalid(
            "a checkpointed quantization handles signals, so it needs the main thread; call "
            "quantize there, or use install(stop_signals=())"
        )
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
