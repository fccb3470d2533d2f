"""A `torch.distributed` process group, as the library's group.

Messages travel by the group's own all-gather if that works on the CPU, and otherwise through its
store: NCCL ends the process at its timeout instead of raising, and needs to be told each rank's
GPU. The store also carries what a collective cannot: that a rank has left, and which ranks are
waiting. A rank that has left joins no collective, since the others may be in one of the job's own.
"""

import json
import sys
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .._errors import Error, Invalid, RankFailed

_FRAME = 256
"""Room for the usual message, so that it takes one collective."""
_LENGTH = 8
_GREETING = b"stepkeep/"
_OUT_OF_STEP = (
    "the ranks did not all make the same collective calls; every rank must enter the run and "
    "finish the same steps"
)
_SLOW_S = 0.2
"""How long a rank waits before it announces that, and between checks for a rank that has left."""


class Group:
    def __init__(self, group: Any) -> None:
        dist = sys.modules.get("torch.distributed")
        if dist is None or not dist.is_available() or not isinstance(group, dist.ProcessGroup):
            raise Invalid(
                "group must be a torch.distributed process group that this process is in, such as "
                f"torch.distributed.group.WORLD, not {group!r:.80}"
            )
        self._torch, self._dist, self._group = sys.modules["torch"], dist, group
        self.rank: int = group.rank()
        self.size: int = group.size()
        self._done = 0
        """How many collectives have ended."""
        self._prefix: str | None = None
        self._has_ended = False
        backends = dist.get_backend_config(group).split(",")
        self._has_cpu = any(backend.startswith("cpu:") for backend in backends)

    def rendezvous(self) -> None:
        """Agrees on a new prefix for keys in the store, which may hold an earlier attempt's."""
        own = _GREETING + uuid.uuid4().hex.encode()
        if not self._has_cpu:
            self._collective(lambda: self._rendezvous_in_store(own.decode()))
            return
        # Ranks that gave up an earlier run in this process may have left one collective waiting.
        for _ in range(2):
            names = self._gather(own, _FRAME)
            if all(name.startswith(_GREETING) for name in names):
                self._prefix = names[0][: len(own)].decode()
                return
        raise RankFailed(_OUT_OF_STEP)

    def all_gather(self, message: bytes) -> list[bytes]:
        if not self._has_cpu:
            return self._collective(lambda: self._gather_in_store(message))
        frames = self._gather(len(message).to_bytes(_LENGTH) + message, _FRAME)
        lengths = [int.from_bytes(frame[:_LENGTH]) for frame in frames]
        if max(lengths) > 1 << 30:
            raise RankFailed(_OUT_OF_STEP)
        if max(lengths) > _FRAME - _LENGTH:
            frames = [bytes(_LENGTH) + frame for frame in self._gather(message, max(lengths))]
        return [frame[_LENGTH:][:length] for frame, length in zip(frames, lengths, strict=True)]

    def for_tensors(self) -> Any:
        """torch's group, if it can send tensors that are on the CPU."""
        if not self._has_cpu:
            advice = 'give the run one such as torch.distributed.new_group(backend="gloo")'
            raise Invalid(f"this group cannot send tensors on the CPU; {advice}")
        return self._group

    def end_together(self) -> None:
        """Notes that all ranks ended the run together, so `leave` has nothing to announce."""
        self._has_ended = True

    def leave(self, cursor: int, error: BaseException | None) -> None:
        """Makes the next all-gather of the other ranks fail. It does not wait for them."""
        if self._has_ended:
            return
        self._has_ended = True
        if (other := self._left()) is None:
            reason = (
                f"{type(error).__name__}: {error}" if error else f"it left after {cursor} steps"
            )
            self._post("left", json.dumps([self.rank, self._done, reason[:2000]]))
        elif error is not None and not isinstance(error, Error):
            # Most likely one of the job's own collectives has failed for want of that rank.
            error.add_note(f"stepkeep: before this, {other}")

    def _collective(self, exchange: Callable[[], list[bytes]]) -> list[bytes]:
        try:
            messages = exchange()
        except RuntimeError as error:
            self._has_ended = True
            raise self._left() or self._absent(error) from error
        self._done += 1
        return messages

    def _gather(self, data: bytes, size: int) -> list[bytes]:
        torch = self._torch
        own = torch.frombuffer(bytearray(data[:size].ljust(size, b"\0")), dtype=torch.uint8)
        frames = [torch.empty(size, dtype=torch.uint8, device="cpu") for _ in range(self.size)]

        def exchange() -> list[bytes]:
            work = self._dist.all_gather(frames, own, self._group, async_op=True)
            self._wait(work.is_completed)
            work.wait()
            return [bytes(frame.tolist()) for frame in frames]

        return self._collective(exchange)

    def _rendezvous_in_store(self, own: str) -> list[bytes]:
        """Each rank asks rank 0 under a new name, so no answer to an earlier attempt fits."""
        store = self._group.get_group_store()

        def answer() -> bool:
            waiting = [r for r in range(1, self.size) if not store.check([f"{own}/0/{r}"])]
            for question in (f"stepkeep/question/{rank}" for rank in waiting):
                if store.check([question]):
                    store.set(f"{store.get(question).decode()}/answer", own)
            return not waiting

        if self.rank == 0:
            self._prefix = own
            self._wait(answer, self._timeout())
        else:
            store.set(f"stepkeep/question/{self.rank}", own)
            self._wait(lambda: store.check([f"{own}/answer"]), self._timeout())
            self._prefix = store.get(f"{own}/answer").decode()
        return self._gather_in_store(b"")

    def _gather_in_store(self, message: bytes) -> list[bytes]:
        store, timeout = self._group.get_group_store(), self._timeout()
        *keys, readers = (f"{self._prefix}/{self._done}/{n}" for n in (*range(self.size), "read"))
        store.set(keys[self.rank], message)
        self._wait(lambda: store.check(keys), timeout)
        messages: list[bytes] = store.multi_get(keys)
        if store.add(readers, 1) == self.size:
            for key in (*keys, readers):
                store.delete_key(key)
        elif self.rank == 0:
            # Its process may serve the store, so it stays until the others have read.
            self._wait(lambda: not store.check([readers]), timeout)
        return messages

    def _timeout(self) -> float:
        """The group's timeout in seconds, which torch keeps with its backend."""
        backend = self._group._get_backend(self._group._device_types[0])
        return float(backend.options._timeout.total_seconds())

    def _wait(self, is_done: Callable[[], bool], timeout: float | None = None) -> None:
        began = looked = time.monotonic()
        while not is_done():
            now = time.monotonic()
            if timeout is not None and now - began > timeout:
                raise RuntimeError(f"the group's timeout of {timeout:g} s has passed")
            time.sleep(min(0.005, (now - began) / 8))
            if now - looked > _SLOW_S:
                if looked == began:
                    self._post(f"waiting/{self.rank}", str(self._done))
                looked = now
                if left := self._left():
                    raise left

    def _left(self) -> RankFailed | None:
        if (posted := self._read("left")) is not None:
            rank, done, reason = json.loads(posted)
            # One that left after this collective has played its part in it.
            if done <= self._done:
                return RankFailed(f"rank {rank} failed: {reason}", rank)
        return None

    def _absent(self, error: RuntimeError) -> RankFailed:
        self._post(f"waiting/{self.rank}", str(self._done))
        # The others that are alive say so within this time, if they have reached the collective.
        time.sleep(5 * _SLOW_S)
        waiting = str(self._done)
        absent = [rank for rank in range(self.size) if self._read(f"waiting/{rank}") != waiting]
        if not absent or self.rank in absent:
            return RankFailed(f"the ranks could not reach one another: {error}")
        if len(absent) > 1:
            return RankFailed(f"ranks {absent} have not come, and one may have died: {error}")
        return RankFailed(f"rank {absent[0]} did not come, or has died: {error}", absent[0])

    def _post(self, name: str, text: str) -> None:
        # The store may have gone with the rank that served it.
        with suppress(RuntimeError):
            if self._prefix is not None:
                self._group.get_group_store().set(f"{self._prefix}/{name}", text)

    def _read(self, name: str) -> str | None:
        with suppress(RuntimeError):
            store, key = self._group.get_group_store(), f"{self._prefix}/{name}"
            if self._prefix is not None and store.check([key]):
                return str(store.get(key).decode())
        return None
