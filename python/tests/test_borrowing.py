"""`snapshot="borrow"`: tensors are written behind the next step, and a change is caught."""

import contextlib
import random
import threading

import numpy as np
import pytest
import stepkeep
import torch
from stepkeep._tensors import streams
from torch.multiprocessing.reductions import StorageWeakRef

COUNT, SHAPE = 8, (512, 256)
"""More tensors than there are writing threads, so that the last is read after a release."""


def tensors(step):
    generator = torch.Generator().manual_seed(step)
    return [torch.rand(SHAPE, generator=generator) for _ in range(COUNT)]


def assert_holds(root, cursor):
    snapshot = stepkeep.load(root)
    assert snapshot.cursor == cursor
    for found, saved in zip(snapshot.state["x"], tensors(cursor - 1), strict=True):
        assert torch.equal(torch.as_tensor(found), saved)


@pytest.fixture
def gate(monkeypatch):
    """Holds the commit's threads after the first tensor that each has read, until it is set."""
    gate, release = threading.Event(), streams.Loan.release
    monkeypatch.setattr(streams.Loan, "release", lambda loan: gate.wait(60) and release(loan))
    yield gate
    gate.set()


def shrink(tensor):
    tensor.untyped_storage().resize_(0)


def in_inference_mode(tensor):
    with torch.inference_mode():
        return tensor.clone()


def fill_in_inference_mode(tensor):
    with torch.inference_mode():
        tensor[100:200] = 0


CHANGES = {
    "one element, already read": (0, torch.clone, lambda t: t[3, 3].zero_()),
    "one element, not yet read": (-1, torch.clone, lambda t: t.t()[3].narrow(0, 3, 1).zero_()),
    "through data": (-1, torch.clone, lambda t: t.data.mul_(2)),
    "through NumPy": (-1, torch.clone, lambda t: t.numpy()[100:200].fill(0)),
    "an array": (-1, lambda t: t.numpy().copy(), lambda a: a[100:200].fill(0)),
    "inference mode": (-1, in_inference_mode, fill_in_inference_mode),
    "released storage": (-1, torch.clone, shrink),
    "grown storage": (-1, torch.clone, lambda t: t.untyped_storage().resize_(64 << 20)),
}


@pytest.mark.parametrize("how", CHANGES)
def test_change_drops_that_commit_warns_by_name_and_ends_the_borrowing(root, gate, caplog, how):
    position, make, change = CHANGES[how]
    with stepkeep.Run(root, 4, snapshot="borrow") as run:
        run.start()
        run.state["x"] = [make(tensor) for tensor in tensors(0)]
        run.artifacts["first"] = b"kept"
        run.boundary(0)
        change(run.state["x"][position])
        gate.set()
        with pytest.raises(stepkeep.NotFound):
            stepkeep.load(root)

        run.state["x"] = tensors(1)
        run.boundary(1)
        assert f'state["x"][{position % COUNT}] was changed' in caplog.text
        run.state["x"] = tensors(2)
        run.boundary(2)
        run.state["x"][-1].zero_()
        run.flush()
        assert_holds(root, 3)
        run.state["x"] = tensors(3)
        run.boundary(3)
    assert stepkeep.load(root).artifacts["first"].read() == b"kept"


@pytest.mark.parametrize("make", [torch.clone, in_inference_mode])
def test_replaced_tensors_are_written_and_let_go_before_the_commit_ends(
    root, gate, monkeypatch, make
):
    freed, is_intact = [], streams.Loan.is_intact

    def note_and_check(loan):
        freed.append(all(storage.expired() for storage in storages))
        return is_intact(loan)

    monkeypatch.setattr(streams.Loan, "is_intact", note_and_check)
    with stepkeep.Run(root, 2, snapshot="borrow", staging_bytes="100KB") as run:
        run.start()
        run.state["x"] = [make(tensor) for tensor in tensors(0)]
        storages = [StorageWeakRef(tensor.untyped_storage()) for tensor in run.state["x"]]
        run.boundary(0)
        run.state["x"] = tensors(1)
        assert not any(storage.expired() for storage in storages)
        gate.set()
        run.flush()
        assert freed == [True] * COUNT
        assert_holds(root, 1)
        run.boundary(1)


def test_sparse_write_that_is_still_running_when_the_commit_has_read_all_is_caught(root):
    size, count = 1 << 20, 300_000_000
    places, ones = torch.tensor([size - 100]).expand(count), torch.tensor([1]).expand(count)
    with stepkeep.Run(root, 2, snapshot="borrow") as run:
        run.start()
        run.state["x"] = torch.zeros(size, dtype=torch.int64)
        run.boundary(0)
        run.state["x"].scatter_add_(0, places, ones)
        # The commit is right only if it ended before the write began.
        with contextlib.suppress(stepkeep.Invalid):
            run.flush()
            assert not stepkeep.load(root).state["x"].any()
        run.boundary(1)


def test_borrowing_stores_the_same_bytes_as_copying(tmp_path):
    matrix = torch.rand(SHAPE)
    state = {
        "shared": [matrix, matrix],
        "transposed": torch.rand(SHAPE).t(),
        "permuted": torch.rand(64, 1, 32, 64).permute(2, 1, 3, 0).bfloat16(),
        "with gaps": torch.rand(1024, 256)[::2],
        "offset": torch.rand(1024, 256)[300:],
        "expanded": torch.rand(256).expand(SHAPE),
        "conjugate": torch.rand(SHAPE, dtype=torch.complex64).conj(),
        "parameter": torch.nn.Parameter(torch.rand(SHAPE)),
        "fortran": np.asfortranarray(np.random.rand(*SHAPE)),
        "reversed": np.random.rand(*SHAPE)[::-1],
        "big-endian": np.random.rand(*SHAPE).astype(">f8"),
        "bytes": random.randbytes(1 << 20),
    }
    digests = []
    for snapshot in ("copy", " Borrow "):
        keywords = {"snapshot": snapshot, "check_finite": True, "on_event": (events := []).append}
        with stepkeep.Run(tmp_path / snapshot.strip(), 2, rng=False, **keywords) as run:
            for _ in run:
                run.state.update(state)
        digests += [e.detail["continuation"] for e in events if e.name == "checkpoint_committed"]
    assert len(digests) == 4 and len(set(digests)) == 1


def test_check_finite_looks_into_borrowed_tensors(root):
    run = stepkeep.Run(root, 2, snapshot="borrow", check_finite=True)
    with pytest.raises(stepkeep.Invalid, match="NaN"), run:
        for _ in run:
            run.state["x"] = torch.full(SHAPE, torch.nan)


CARELESS = """
    import random, torch
    with stepkeep.Run(sys.argv[1], 10_000, snapshot="borrow", verify="lazy", rng=False) as run:
        for step in run:
            old, value = run.state.get("x", []), step.index + 1
            time.sleep(random.random() / 200)
            if old and random.random() < 0.3:
                start = random.randrange(1 << 19)
                random.choice(old)[start : start + random.choice([1, 1 << 19])] = -1
            run.state["x"] = [torch.full((1 << 19,), 8 * value + i) for i in range(8)]
            run.artifacts[step.name] = step.name.encode()
"""


def test_random_changes_and_kills_never_leave_a_wrong_generation(root, start, wait_for_commit):
    for _ in range(4):
        process = start(CARELESS, root)
        for _ in range(6):
            wait_for_commit(process, root)
            snapshot = stepkeep.load(root)
            assert len(snapshot.artifacts) == snapshot.cursor
            for i, tensor in enumerate(snapshot.state["x"]):
                assert (tensor == 8 * snapshot.cursor + i).all()
        process.kill()
        process.wait()
