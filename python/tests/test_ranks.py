"""Ranks under torchrun, with gloo on 127.0.0.1."""

import json
import os
import random
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import stepkeep

JOB = Path(__file__).with_name("ranks_job.py")


def launch(root, steps, ranks, before=(), **options):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    return subprocess.Popen(
        [*before, *torchrun, JOB, root, str(steps), json.dumps(options)],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        text=True,
    )


def torchrun(root, steps=6, ranks=2, **options):
    """Returns whether it succeeded, and each thing that the ranks said."""
    process = launch(root, steps, ranks, **options)
    lines = process.communicate()[0].splitlines()
    return process.returncode == 0, [json.loads(line) for line in lines]


def said(lines, key):
    return [line[key] for line in lines if key in line]


def results(root):
    snapshots = [stepkeep.load(path) for path in sorted(root.glob("rank-*"))]
    assert snapshots and all(snapshot.finished for snapshot in snapshots)
    return [
        (s.state["hidden"].numpy().tobytes(), [a.read() for a in s.artifacts.values()])
        for s in snapshots
    ]


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    root = tmp_path_factory.mktemp("straight")
    assert torchrun(root)[0]
    return results(root)


@pytest.mark.parametrize("kills", [4, pytest.param(20, marks=pytest.mark.matrix)])
def test_four_ranks_that_are_killed_end_with_the_bytes_of_a_straight_run(kills, tmp_path, root):
    steps, durable = 300, 0
    assert torchrun(tmp_path / "straight", steps, 4)[0]
    for kill in range(kills):
        trouble = ["kill", random.randrange(4), random.randrange(4)]
        settings = {"background": kill % 3 > 0}
        succeeded, lines = torchrun(root, steps, 4, trouble=trouble, run=settings)
        (resumed,) = set(said(lines, "resumed"))
        assert not succeeded and resumed >= durable
        durable = max([resumed, *said(lines, "durable")])
    succeeded, lines = torchrun(root, steps, 4)
    assert succeeded and min(said(lines, "resumed")) >= durable > 0
    assert results(root) == results(tmp_path / "straight")
    assert len({state for state, _ in results(root)}) == 4


def test_signal_to_one_rank_stops_all_and_the_command_sees_them_as_one(root, command, straight):
    options = {"trouble": ["signal", 1, 2], "run": {"interval": "step:2"}, "linger": 2}
    _, lines = torchrun(root, **options)
    stops = [message.partition(";")[0] for message in said(lines, "message")]
    assert stops == ["stopped after 3 steps (signal)"] * 2
    status = command("status", root)
    assert (status["state"], status["stop_reason"], status["cursor"]) == ("stopped", "signal", 3)
    assert [rank["rank"] for rank in status["ranks"]] == [0, 1] and status["world_size"] == 2
    assert [(line["cursor"], line["world_size"]) for line in command("ls", root)["roots"]] == [
        (3, 2)
    ]
    assert command("verify", root)["resume_at"] == 3
    assert "rank-0" in command("show", root, code=1)

    current = json.loads((root / "rank-1" / "CURRENT").read_text())["stepkeep"]
    assert current["agreed"] == [3, 2]
    manifest = f"rank-1/objects/{current['generations'][0]['manifest']['digest']}"
    (root / manifest).unlink()
    found = command("verify", root, code=1)
    assert ([damage["file"] for damage in found["damage"]], found["resume_at"]) == ([manifest], 2)
    assert said(torchrun(root)[1], "resumed") == [2, 2]
    assert results(root) == straight
    assert command("status", root)["state"] == "finished"


def test_failed_step_names_its_rank_and_a_lost_disk_is_no_fresh_start(root, command):
    _, lines = torchrun(root, trouble=["raise", 1, 3], linger=3)
    assert said(lines, "message") == ["rank 1 failed: MemoryError: no room for the layer"]
    assert (said(lines, "error"), said(lines, "culprit")) == (["RankFailed"], [1])

    shutil.rmtree(root / "rank-0")
    assert command("verify", root)["ranks"] == [1]
    _, lines = torchrun(root, linger=1)
    assert said(lines, "error") == ["Corrupt"] * 2 and not said(lines, "resumed")
    assert "rank-0 holds no checkpoint" in said(lines, "message")[0]
    assert command("verify", root, code=1)["resume_at"] is None
    assert command("status", root, code=1)["damaged"]
    assert stepkeep.load(root / "rank-1").cursor == 3


def test_collective_of_the_job_that_fails_for_want_of_a_rank_names_it(root):
    # The launcher must not end rank 0 before it has spoken.
    _, lines = torchrun(root, trouble=["raise", 1, 2], early=True, run={"stop_signals": ["TERM"]})
    (notes,) = said(lines, "notes")
    assert notes == ["stepkeep: before this, rank 1 failed: MemoryError: no room for the layer"]


def test_ranks_can_try_again_in_the_same_processes(root, straight):
    succeeded, lines = torchrun(root, trouble=["raise", 1, 3], retry=True)
    assert succeeded and sorted(said(lines, "resumed")) == [0, 0, 3, 3]
    assert results(root) == straight


def test_rank_that_never_comes_fails_the_others_within_the_timeout(root, straight):
    succeeded, lines = torchrun(root, trouble=["hang", 0, 3], timeout=5)
    assert not succeeded
    assert (said(lines, "error"), said(lines, "culprit")) == (["RankFailed"], [0])
    assert said(torchrun(root)[1], "resumed") == [3, 3]
    assert results(root) == straight


def test_operator_stops_a_supervised_group_which_is_not_started_again(root, command):
    supervisor = [sys.executable, "-m", "stepkeep", "run", root, "--stall", "60s", "--"]
    with launch(root, 10_000, 2, before=supervisor, pause=0.05) as process:
        try:
            while json.loads(process.stdout.readline()).get("durable", 0) < 2:
                pass
            assert command("top", root)["state"] == "running"
            assert command("stop", root, "--wait")["stop_reason"] == "operator"
            process.communicate()
        finally:
            process.terminate()
    assert process.returncode == 75


@pytest.mark.s3
def test_ranks_whose_disks_are_lost_resume_from_the_mirror(root, url, command, straight):
    torchrun(root, trouble=["signal", 0, 3], run={"mirror": url}, linger=1)
    assert command("status", root)["mirror"] == {"url": url, "cursor": 4}
    shutil.rmtree(root)
    assert said(torchrun(root, run={"mirror": url})[1], "resumed") == [4, 4]
    assert results(root) == straight
    assert command("pull", "copy", url)["ranks"] == [0, 1]
    assert results(root.parent / "copy") == straight


def test_what_is_no_process_group_is_refused(root):
    with pytest.raises(stepkeep.Invalid, match="process group"):
        stepkeep.Run(root, 1, group=4)
