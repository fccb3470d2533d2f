"""A job goes on with another number of ranks, with gloo."""

import json
import re
import shutil
import uuid
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import reshard_job
import stepkeep
from plugin_jobs import KILLED, Attempts
from reshard_job import STEPS

attempts = Attempts("reshard_job")
# Each digit is one batch, so this says that each was counted once, and doubled once a step.
TOTALS = [1_111_111 * 2**step for step in range(STEPS)]


def attempt(root, size, kill=None, **keywords):
    """Kills the last rank at a point. Returns what the ranks printed."""
    meeting = root.with_name(uuid.uuid4().hex)

    def rank(number):
        own = keywords | {"kill": kill if number == size - 1 else None}
        return attempts.run(reshard_job.attempt, root, number, size, meeting, **own)

    with ThreadPoolExecutor(size) as pool:
        ended = list(pool.map(rank, range(size)))
    assert (ended[-1].code == KILLED) == bool(kill), ended
    return "".join(each.output for each in ended)


def said(output, key):
    lines = map(json.loads, re.findall("^said (.*)", output, re.MULTILINE))
    return [line[key] for line in lines if key in line]


def test_job_goes_from_four_ranks_to_two_and_to_three_with_kills(root, command):
    attempt(root, 4, "step-2")
    attempt(root, 2, "reshard")
    assert said(attempt(root, 2, "step-2"), "resumed") == [2] * 2
    assert said(attempt(root, 4, "step-2", reshard=None), "resumed") == [2] * 4
    assert said(attempt(root, 2, "step-4"), "resumed") == [2] * 2
    status = command("status", root)
    assert (status["cursor"], status["world_size"], len(status["ranks"])) == (4, 2, 2)
    output = attempt(root, 3)
    assert (said(output, "resumed"), said(output, "totals")) == ([4] * 3, [TOTALS] * 3)
    assert command("status", root)["state"] == "finished"
    assert command("verify", root)["ranks"] == [0, 1, 2]
    for rank in range(3):
        artifacts = stepkeep.load(root / f"rank-{rank}").artifacts
        assert [int(artifacts[f"total/{step}"].read()) for step in range(STEPS)] == TOTALS
    history = command("show", root / "rank-2")["history"]
    sizes = [(each["last"], each["settings"]["stepkeep_group.world_size"]) for each in history]
    assert sizes == [(1, "4"), (3, "2"), (5, "3")]


def test_error_stays_without_reshard_or_without_an_old_rank(root):
    error = "world_size: checkpoint has 3, this run has 2"
    attempt(root, 3, "step-2")
    assert error in attempt(root, 2, reshard=None)
    shutil.rmtree(root / "rank-2")
    assert error in attempt(root, 2)


def test_group_is_forked_and_replayed_by_another_number_of_ranks(root, tmp_path):
    attempt(root, 2)
    assert stepkeep.fork(root, tmp_path / "fork", at=3).replay
    assert said(attempt(tmp_path / "fork", 3, "step-2"), "resumed") == [0] * 3
    output = attempt(tmp_path / "fork", 1)
    assert (said(output, "resumed"), said(output, "totals")) == ([2], [TOTALS])


def test_mirror_follows_a_reshard(root, tmp_path, command):
    keywords = {"mirror": tmp_path / "mirror", "keep_every": 1}
    attempt(root, 3, "step-2", **keywords)
    command("push", root, keywords["mirror"])
    # The mirror is left with what three ranks made.
    attempt(root, 2, "step-4", keep_every=1)
    assert said(attempt(root, 2, "step-5", **keywords), "resumed") == [4] * 2
    shutil.rmtree(root)
    assert "stepkeep pull" in attempt(root, 4, **keywords)
    command("pull", root, keywords["mirror"])
    assert said(attempt(root, 4, **keywords), "totals") == [TOTALS] * 4
    shutil.rmtree(root)
    output = attempt(root, 4, **keywords)
    assert (said(output, "resumed"), said(output, "totals")) == ([STEPS] * 4, [TOTALS] * 4)


def test_mirror_of_one_rank_may_be_ahead_of_what_is_resharded(root, tmp_path, command):
    attempt(root, 2, "step-4", keep_last=4)
    command("rewind", root / "rank-1", "--to", 3, "--yes")
    command("push", root, mirror := tmp_path / "mirror")
    output = attempt(root, 3, mirror=mirror)
    assert (said(output, "resumed"), said(output, "totals")) == ([3] * 3, [TOTALS] * 3)


def test_rank_that_is_lost_after_a_reshard_is_no_reason_to_go_back(root):
    attempt(root, 2, "step-2", keep_every=2)
    attempt(root, 3, "step-5", keep_every=2)
    shutil.rmtree(root / "rank-2")
    assert "rank-2 holds no checkpoint" in attempt(root, 3, keep_every=2)
    assert "checkpoint has 3, this run has 2" in attempt(root, 2, keep_every=2)


def test_tracked_models_that_differ_by_rank_are_not_resharded(root):
    attempt(root, 2, "step-2", own_model=True)
    assert "different artifacts named 'module/0'" in attempt(root, 1)
    assert "tracked models differ" in attempt(root, 1, reshard=reshard_job.forget)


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
        (old_ranks({"n": [1]}, {"n": [2]}), None, r"state\['n'\] differs"),
        (old_ranks({"x": [1, 2]}), 2, "have 2 batches"),
        (old_ranks({"x": [1, 2]}), [2, 1], "have 2 batches"),
        (old_ranks({}, {}, artifacts=[{"a": 1}, {"a": 2}]), None, "different artifacts named 'a'"),
    ],
)
def test_split_batches_drops_nothing_in_silence(old, counts, says):
    with pytest.raises(stepkeep.Invalid, match=says):
        stepkeep.split_batches("x", shared="n", counts=counts)(old, 0, 2)
