"""The base class of the jobs that the native engine calls to save and restore."""

from collections.abc import Callable
from typing import Any, TypeAlias

from .. import _native
from .._errors import Invalid, Mismatch
from .._tensors import torch_backend
from .._tensors.streams import Streams
from .._values import global_rng
from .._values.decode import decode
from .._values.decoder_check import DecoderCheck
from .._values.encode import Encoder, encode
from .deferred import Deferred

Handles: TypeAlias = list[tuple[str, _native.Stored]]
Changes: TypeAlias = list[tuple[str, _native.Artifact | None]]

_OURS = "__stepkeep__"
"""The key under which the package adds its own entries to the caller's state."""


def split(tree: Any) -> tuple[Any, dict[str, Any]]:
    """The caller's state and the package's additions, both still encoded."""
    if not isinstance(tree, dict):
        return tree, {}
    extras = tree.pop(_OURS, {})
    return extras.pop("state", tree), extras


def join(tree: object, extras: dict[str, Any]) -> object:
    """The opposite of `split`."""
    if not extras:
        return tree
    return tree | {_OURS: extras} if isinstance(tree, dict) else {_OURS: extras | {"state": tree}}


class Job:
    """Waits for deferred work, encodes the state, and saves the global random generators."""

    def __init__(self, rng: bool) -> None:
        self.deferred = Deferred()
        self.streams: Streams | None = None
        self.device_for: torch_backend.DeviceFor | None = None
        """Set if a resume may move the state to other devices."""
        self.reused = 0
        """How many steps a fork took over, if this attempt has any of them to replay."""
        self.reshard: Callable[[list[_native.Snapshot], int, int], object] | None = None
        """The engine calls it to make this rank's share of what other ranks committed."""
        self._saves_rng = rng
        self._rng: dict[str, Any] | None = None
        self._ready = False
        self._decoder_check = DecoderCheck()

    def quiesce(self) -> None:
        self.deferred.quiesce()

    def hand_over(self) -> Changes:
        self.deferred.poll()
        return []

    def committed(self, handles: Callable[[], Handles]) -> None:
        pass

    def before_steps(self) -> None:
        """Called after the caller's set-up code, which may have drawn random numbers."""
        if self._rng is not None:
            global_rng.restore(self._rng, self.device_for)
        self._ready = True

    def after_step(self) -> None:
        if not self._ready:
            raise Invalid(
                "run.boundary needs run.start() first; call it just before the first step"
            )
        self._rng = None

    def after_boundary(self) -> None:
        pass

    def note_activity(self) -> None:
        """Says that the current step has done work."""

    def check_state(self, state: object) -> None:
        """Refuses a state that a commit would refuse. It copies only what a decoder is tried on."""
        self._encode(state, Encoder(reads=False))

    def _encode(self, state: object, encoder: Encoder) -> object:
        tree = encoder.encode(state, "state")
        if isinstance(tree, dict) and _OURS in tree:
            raise Invalid(f"the key {_OURS!r} of a state is stepkeep's own; use another")
        self._decoder_check.run(encoder.samples.values())
        return tree

    def _pack(self, state: object, extras: dict[str, Any]) -> object:
        torch_backend.synchronize()
        encoder = Encoder(streams=self.streams)
        tree = self._encode(state, encoder)
        encoder.warn_of_overlap()
        if self._saves_rng:
            extras["rng"] = encode(global_rng.capture(), "the random state")
        return join(tree, extras)

    def _unpack(self, tree: object) -> tuple[Any, dict[str, Any]]:
        state, extras = split(tree)
        if self._saves_rng:
            if "rng" not in extras:
                raise Mismatch("the checkpoint has no random state to restore; pass rng=False")
            self._rng = decode(extras["rng"], "the random state", "cpu")
        return decode(state, "state", device_for=self.device_for), extras
