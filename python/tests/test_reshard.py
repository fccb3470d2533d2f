"""A job goes on with another number of ranks, under torchrun with gloo."""

import functools
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import stepkeep
from test_ranks import said, torchrun

STEPS = 6
# Each digit is one batch, so this says that each was counted once, and doubled once a step.
TOTALS = [1_111_111 * 2**step for step in range(STEPS)]
attempt = functools.partial(torchrun, steps=STEPS, job=Path(__file__).with_name("reshard_job.py"))


def test_job_goes_from_four_ranks_to_two_and_to_three_with_kills(root, command):
    assert not attempt(root, ranks=4, kill=2)[0]
    assert not attempt(root, ranks=2, kill="reshard")[0]
    assert said(attempt(root, ranks=2, kill=4)[1], "resumed") == [2] * 2
    status = command("status", root)
    assert (status["cursor"], status["world_size"], len(status["ranks"])) == (4, 2, 2)
    _, lines = attempt(root, ranks=3)
    assert (said(lines, "resumed"), said(lines, "totals")) == ([4] * 3, [TOTALS] * 3)
    assert (command("status", root)["state"], command("verify", root)["ranks"]) == (
        "finished",
        [0, 1, 2],
    )
    for rank in range(3):
        artifacts = stepkeep.load(root / f"rank-{rank}").artifacts
        assert [int(artifacts[f"total/{step}"].read()) for step in range(STEPS)] == TOTALS
    history = command("show", root / "rank-2")["history"]
    sizes = [(each["last"], each["settings"]["stepkeep_group.world_size"]) for each in history]
    assert sizes == [(1, "4"), (3, "2"), (5, "3")]


@pytest.mark.matrix
def test_error_stays_without_reshard_or_without_an_old_rank(root):
    attempt(root, ranks=3, kill=2)
    errors = said(attempt(root, ranks=2, reshard=False)[1], "error")
    shutil.rmtree(root / "rank-2")
    errors += said(attempt(root, ranks=2)[1], "error")
    assert len(errors) == 4
    assert all("world_size: checkpoint has 3, this run has 2" in error for error in errors)


@pytest.mark.matrix
def test_group_is_forked_and_replayed_by_another_number_of_ranks(root, tmp_path):
    attempt(root, ranks=2)
    assert stepkeep.fork(root, tmp_path / "fork", at=3).replay
    assert said(attempt(tmp_path / "fork", ranks=3, kill=2)[1], "resumed") == [0] * 3
    _, lines = attempt(tmp_path / "fork", ranks=1)
    assert (said(lines, "resumed"), said(lines, "totals")) == ([2], [TOTALS])


@pytest.mark.matrix
def test_mirror_follows_a_reshard(root, tmp_path, command):
    run = {"mirror": str(tmp_path / "mirror"), "keep_every": 1}
    for ranks, kill in [(3, 2), (2, 4)]:
        attempt(root, ranks=ranks, kill=kill, run=run)
        command("push", root, run["mirror"], "--yes")
    shutil.rmtree(root)
    assert "stepkeep pull" in said(attempt(root, ranks=4, run=run)[1], "error")[0]
    command("pull", root, run["mirror"])
    assert said(attempt(root, ranks=4, run=run)[1], "totals") == [TOTALS] * 4
    shutil.rmtree(root)
    _, lines = attempt(root, ranks=4, run=run)
    assert (said(lines, "resumed"), said(lines, "totals")) == ([STEPS] * 4, [TOTALS] * 4)


def old_ranks(*states, artifacts=None):
    artifacts = artifacts or [{}] * len(states)
    return [SimpleNamespace(state=s, artifacts=a) for s, a in zip(states, artifacts, strict=True)]


@pytest.mark.parametrize("size", range(1, 8))
def test_split_batches_keeps_the_order(size):
    old = old_ranks({"x": [0, 1, 2]}, {"x": []}, {"x": (3, 4)})
    shares = [stepkeep.split_batches("x")(old, rank, size)[0]["x"] for rank in range(size)]
    assert [batch for share in shares for batch in share] == [0, 1, 2, 3, 4]
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


@pytest.mark.parametrize(
    ("old", "counts", "says"),
    [
        (old_ranks({"x": [1], "sum": 1}), None, r"cannot divide state\['sum'\]"),
        (old_ranks({"x": "ab"}), None, r"cannot divide state\['x'\]"),
        (old_ranks({"x": [1, 2]}), [2, 1], "have 2 batches"),
        (old_ranks({}, {}, artifacts=[{"a": 1}, {"a": 2}]), None, "different artifacts named 'a'"),
    ],
)
def test_split_batches_drops_nothing_in_silence(old, counts, says):
    with pytest.raises(stepkeep.Invalid, match=says):
        stepkeep.split_batches("x", counts=counts)(old, 0, 2)
