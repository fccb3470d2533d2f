"""Deadlines, full disks and the finite check, as Python gives them."""

import contextlib
import resource
import time
from datetime import UTC, datetime, timedelta, timezone

import pytest
import stepkeep
import torch


def skip_all(root, **keywords):
    with stepkeep.Run(root, 3, **keywords) as run:
        for step in run:
            step.skip()


PAST = [
    {"deadline": 0},
    {"deadline": "0s"},
    {"deadline": time.time() - 5},
    {"deadline": datetime.now()},
    {"deadline": datetime.now(timezone(timedelta(hours=9))).isoformat()},
    {"deadline": "1-00:00:00", "deadline_margin": "24:00:00"},
    {"deadline": timedelta(hours=1), "deadline_margin": "1H"},
    {"deadline": datetime.now(UTC) + timedelta(hours=5), "deadline_margin": 5 * 3600},
]


@pytest.mark.parametrize("keywords", PAST)
def test_deadline_that_has_passed_stops_after_one_step(root, keywords):
    with pytest.raises(stepkeep.Stopped) as stop:
        skip_all(root, **keywords)
    assert (stop.value.cursor, stop.value.reason) == (1, "deadline")
    skip_all(root, deadline="10 h", interval="time:10m")
    assert stepkeep.load(root).finished


@pytest.mark.parametrize(
    "interval, cursors", [(2, [3, 2]), ("2", [3, 2]), ("04:00:00", [3]), (timedelta(hours=4), [3])]
)
def test_interval_is_a_count_or_a_duration(root, command, interval, cursors):
    skip_all(root, interval=interval, keep_last=9, staging_bytes="4GiB")
    assert [kept["cursor"] for kept in command("status", root)["generations"]] == cursors


def test_ambiguous_size_is_refused_with_both_readings(root):
    with pytest.raises(stepkeep.Invalid, match=r"`4GB`.*`4GiB`"):
        skip_all(root, staging_bytes="4G")


def test_slurms_end_time_counts_unless_the_deadline_is_none(root, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(time.time())))
    with pytest.raises(stepkeep.Stopped, match="deadline"):
        skip_all(root)
    skip_all(root, deadline=None)


@contextlib.contextmanager
def no_room():
    """Files above 500 kB cannot be written."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_with_continue_a_full_disk_warns_and_nothing_is_lost(root, caplog):
    data = bytearray(1_000_000)
    with stepkeep.Run(root, on_commit_error="continue") as run:
        run.start(3)
        for position in range(3):
            data[0] = position
            run.artifacts[str(position)] = data
            with no_room() if position < 2 else contextlib.nullcontext():
                run.boundary(position)
                run.flush()
    assert "File too large" in caplog.text and "0 steps durable" in caplog.text
    assert [stored.read()[0] for stored in stepkeep.load(root).artifacts.values()] == [0, 1, 2]


def test_last_commit_that_failed_is_not_made_later_from_a_changed_state(root):
    with stepkeep.Run(root, 1, on_commit_error="continue") as run:
        with no_room(), pytest.raises(stepkeep.StorageError):
            for _ in run:
                run.state["large"] = bytes(1_000_000)
        run.state.clear()
    with pytest.raises(stepkeep.NotFound):
        stepkeep.load(root)


def test_warns_early_when_the_disk_will_not_hold_the_plan(root, caplog):
    with pytest.raises(stepkeep.Stopped), stepkeep.Run(root, 1_000_000) as run:
        for step in run:
            run.artifacts[step.name] = bytes([step.index]) * 100_000_000
            if step.index == 1:
                run.request_stop()
    assert "may fill up" in caplog.text and "999998 steps left" in caplog.text


FLOATS = "float16 bfloat16 float32 float64 complex64 float8_e5m2 float8_e4m3fn float8_e4m3fnuz"


@pytest.mark.parametrize("bad", ["nan", "-inf"])
@pytest.mark.parametrize("name", FLOATS.split())
def test_finite_check_names_the_tensor_and_keeps_the_good_generations(root, name, bad):
    dtype = getattr(torch, name)
    # The e4m3 types have no infinity.
    values = [torch.finfo(dtype).min, 0.0, float("nan" if "e4m3" in name else bad)]
    refusal = pytest.raises(stepkeep.Invalid, match=r'state\["layers"\]\[0\].*NaN or infinity')
    with refusal, stepkeep.Run(root, 5, check_finite=True) as run:
        for step in run:
            run.state["layers"] = [torch.tensor([1.0, values[step.index]], dtype=dtype)]
    assert stepkeep.load(root).cursor == 2
