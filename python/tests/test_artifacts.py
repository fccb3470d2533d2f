"""`run.artifacts`."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import stepkeep
import torch


def contents(artifacts):
    return {name: stored.read() for name, stored in artifacts.items()}


def test_every_kind_reads_as_stored_also_after_close(root, tmp_path):
    (tmp_path / "file").write_bytes(b"a file")
    tensors = {"w": torch.randn(400, 300, dtype=torch.bfloat16).T, "a": np.arange(3, dtype="i4")}
    given = {
        "bytes": b"bytes",
        "view": memoryview(b"s.t.r.i.d.e.d")[::2],
        "path": tmp_path / "file",
        "frozen": stepkeep.Frozen(tmp_path / "file"),
        "tensors": tensors,
        "array": {"a": tensors["a"]},
    }
    with stepkeep.Run(root, 1) as run:
        for _ in run:
            run.artifacts.update(given)
            assert run.artifacts["tensors"] is tensors
    for artifacts in (run.artifacts, stepkeep.load(root).artifacts):
        assert list(artifacts) == list(given)
        assert [artifacts[name].read() for name in list(given)[:4]] == [
            b"bytes",
            b"strided",
            b"a file",
            b"a file",
        ]
        for stored in artifacts.values():
            assert stored.path().read_bytes() == stored.read()
            assert (stepkeep.fingerprint(stored.path()), stored.size) == (
                stored.digest,
                len(stored.read()),
            )
        for read in (
            artifacts["tensors"].tensors(),
            safetensors.torch.load_file(artifacts["tensors"].path()),
        ):
            assert torch.equal(read["w"], tensors["w"]) and read["a"].tolist() == [0, 1, 2]
        assert artifacts["array"].tensors("numpy")["a"].dtype == np.int32
    with pytest.raises(stepkeep.Invalid, match=r"change to run\.artifacts cannot be saved"):
        run.artifacts["late"] = b"x"


@pytest.mark.parametrize("keywords", [{}, {"background": False}, {"staging_bytes": 1000}])
def test_reused_buffer_and_file_give_each_step_its_own_bytes(root, tmp_path, keywords):
    buffer, tensor, file = bytearray(400), torch.zeros(100_000), tmp_path / "out"
    with stepkeep.Run(root, 7, interval="step:5", **keywords) as run:
        for step in run:
            n = step.index
            buffer[:] = bytes([n]) * 400
            file.write_bytes(buffer)
            run.artifacts.update({f"b{n}": buffer, f"f{n}": file, f"t{n}": {"t": tensor.fill_(n)}})
            if n:
                assert run.artifacts[f"b{n - 1}"].read() == bytes([n - 1]) * 400
                assert run.artifacts[f"t{n - 1}"].tensors()["t"][-1] == n - 1
    stored = stepkeep.load(root).artifacts
    for n in range(7):
        assert stored[f"b{n}"].read() == stored[f"f{n}"].read() == bytes([n]) * 400
        assert stored[f"t{n}"].tensors()["t"].unique().tolist() == [n]


def test_tensor_changed_right_after_a_background_boundary_is_stored_as_it_was(root):
    with stepkeep.Run(root, 3) as run:
        hidden = run.state["hidden"] = torch.zeros(8_000_000)
        for step in run:
            hidden.fill_(step.index + 1)
            step.skip()
            if step.index:
                run.flush()
                assert stepkeep.load(root).state["hidden"].unique().tolist() == [step.index]


def test_path_is_taken_after_the_steps_deferred_work(root, tmp_path):
    def write(name):
        (tmp_path / "noise").write_bytes(bytes(30_000_000))
        (tmp_path / "out").write_text(name)

    with ThreadPoolExecutor() as pool, stepkeep.Run(root, 3, interval="step:5") as run:
        for step in run:
            run.defer(pool.submit(write, step.name))
            run.artifacts[step.name] = tmp_path / "out"
    assert contents(run.artifacts) == {"0": b"0", "1": b"1", "2": b"2"}


@pytest.mark.parametrize("interval", ["step:1", "step:2"])
def test_commit_never_undoes_a_later_assignment_or_del(root, interval):
    with stepkeep.Run(root, 3, interval=interval) as run:
        artifacts = run.artifacts
        for step in run:
            if step.index == 0:
                artifacts.update(c=b"old", b=b"old", a=b"old", gone=b"old")
            elif step.index == 1:
                artifacts["b"] = b"new"
                del artifacts["c"], artifacts["gone"]
                artifacts["c"] = artifacts["a"]
                run.flush()
                assert artifacts["b"] == b"new" and "gone" not in artifacts
            step.skip()
    with stepkeep.Run(root, 3) as resumed:
        for artifacts in (run.artifacts, resumed.artifacts):
            assert list(contents(artifacts).items()) == [
                ("b", b"new"),
                ("a", b"old"),
                ("c", b"old"),
            ]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("a/path/as/text", 'artifacts["x"] is a str; give bytes, a Path'),
        (torch.ones(1), "dict of tensors"),
        ({"w": [1]}, 'artifacts["x"]["w"] is a list'),
        ({"w": torch.ones(1, device="meta")}, 'artifacts["x"]["w"] is a meta tensor'),
        (Path("/absent/file"), "/absent/file"),
    ],
)
def test_bad_artifact_is_refused_and_nothing_is_published(root, value, message):
    with pytest.raises(stepkeep.Error, match=re.escape(message)), stepkeep.Run(root, 2) as run:
        for _ in run:
            run.artifacts["x"] = value
    with pytest.raises(stepkeep.NotFound):
        stepkeep.load(root)


def test_buffer_is_taken_after_the_deferred_work_that_fills_it(root):
    def fill(buffer):
        time.sleep(0.05)
        buffer[:] = b"done"

    with ThreadPoolExecutor() as pool, stepkeep.Run(root, 3, interval="step:5") as run:
        for step in run:
            run.artifacts[step.name] = buffer = bytearray(4)
            run.defer(pool.submit(fill, buffer))
    assert set(contents(run.artifacts).values()) == {b"done"}


def test_value_that_was_never_committed_is_not_replaced_by_an_older_one(root):
    with pytest.raises(ZeroDivisionError), stepkeep.Run(root, 9, interval="step:2") as run:
        for step in run:
            run.artifacts["latest"] = bytes([6 // (3 - step.index)])
    with pytest.raises(stepkeep.NotFound, match="not yet committed when the run ended"):
        run.artifacts["latest"]


def test_path_from_a_snapshot_outlives_the_snapshot(root):
    with stepkeep.Run(root, 1) as run:
        for _ in run:
            run.artifacts.update(a=b"packed", b=b"together")
    assert stepkeep.load(root).artifacts["a"].path().read_bytes() == b"packed"


def test_popitem_takes_the_oldest_and_clear_removes_all_without_reading(root, monkeypatch):
    with stepkeep.Run(root, 2) as run:
        run.start()
        run.artifacts.update(dict.fromkeys("abc", b"x"))
        run.boundary(0)
        name, stored = run.artifacts.popitem()
        assert (name, stored.read()) == ("a", b"x")
        monkeypatch.setattr(type(run.artifacts), "__getitem__", None)
        run.artifacts.clear()
        with pytest.raises(KeyError):
            run.artifacts.popitem()
        run.boundary(1)
    assert not stepkeep.load(root).artifacts
