"""The loop: resuming, leaving, stopping and refusing."""

import dataclasses
import enum
import errno
import logging
import pickle
import random
import signal
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import stepkeep
import torch


class Crash(Exception):
    pass


def count(root, crash_at=None, steps=4, **keywords):
    """Adds the steps' indexes up, and returns those that it ran."""
    ran = []
    with stepkeep.Run(root, steps, **keywords) as run:
        for step in run:
            run.state["sum"] = run.state.get("sum", 0) + step.index
            if step.index == crash_at:
                raise Crash
            ran.append(step.index)
    return ran


def test_step_that_raised_is_repeated_and_no_other(root):
    with pytest.raises(Crash):
        count(root, crash_at=2)
    assert (count(root), count(root)) == ([2, 3], [])
    snapshot = stepkeep.load(root)
    assert (snapshot.state, snapshot.cursor, snapshot.finished) == ({"sum": 6}, 4, True)


def test_steps_may_be_a_count_names_or_steps(tmp_path):
    given = [2, np.int64(2), range(2), iter(["a", "b"]), [stepkeep.Step("layer", 7, "x")], 0]
    expected = [["0", "1"]] * 3 + [["a", "b"], ["x"], []]
    for number, (steps, names) in enumerate(zip(given, expected, strict=True)):
        with stepkeep.Run(tmp_path / str(number), steps) as run:
            assert [step.skip() or step.name for step in run] == names
    assert stepkeep.load(tmp_path / "4").steps == (stepkeep.Step("layer", 7, "x"),)


def test_list_of_a_run_marks_no_step_done(root):
    with pytest.raises(stepkeep.Invalid, match=r"step\.skip"), stepkeep.Run(root, 3) as run:
        run.state["set up"] = True
        list(run)
    with pytest.raises(stepkeep.NotFound):
        stepkeep.load(root)


def test_containers_taken_before_the_loop_still_count_as_used(root):
    with stepkeep.Run(root, 2) as run:
        state, artifacts = run.state, run.artifacts
        for step in run:
            (artifacts if step.index else state)["x"] = b"x"
    assert stepkeep.load(root).finished


def test_zip_that_ends_before_the_last_boundary_warns(root):
    with pytest.warns(stepkeep.RunWarning, match="after 2 of 3"), stepkeep.Run(root, 3) as run:
        for _, step in zip(range(3), run, strict=False):
            run.state["last"] = step.index
    assert stepkeep.load(root).state == {"last": 1}


def test_break_commits_nothing_of_its_step_and_the_run_iterates_once(root):
    with pytest.warns(stepkeep.RunWarning, match="after 1 of 3"), stepkeep.Run(root, 3) as run:
        for step in run:
            run.artifacts[step.name] = b"x"
            if step.index == 1:
                break
        with pytest.raises(stepkeep.Invalid, match="iterated once"):
            iter(run)
    assert list(stepkeep.load(root).artifacts) == ["0"]


def test_stop_is_raised_at_the_next_boundary_once_it_is_durable(root):
    with pytest.raises(stepkeep.Stopped) as stop, stepkeep.Run(root, 9, interval="layer:5") as run:
        for step in run:
            run.state["last"] = step.index
            if step.index == 1:
                assert not run.stop_requested
                run.request_stop()
    assert (stop.value.cursor, stop.value.reason, run.durable) == (2, "caller", 2)
    assert stepkeep.load(root).state == {"last": 1}
    assert pickle.loads(pickle.dumps(stop.value)).cursor == 2


def test_requested_commit_is_durable_after_flush(root):
    with stepkeep.Run(root, 3, interval="step:100") as run:
        for step in run:
            run.flush()
            assert (run.cursor, run.durable) == [(0, 0), (1, 0), (2, 2)][step.index]
            step.skip()
            if step.index == 1:
                run.request_commit()


def test_loop_driven_by_hand(root):
    quiesced = []
    with stepkeep.Run(root, interval="step:2") as run:
        scratch = run.scratch
        assert run.start(["a", "b", "c"], {"bits": 4}) == 0
        with pytest.raises(stepkeep.Invalid, match="the next step is Step\\('step', 0, 'a'\\)"):
            run.boundary("b")
        for position, step in enumerate(["a", 1, stepkeep.Step("step", 2, "c")]):
            run.boundary(step, lambda position=position: quiesced.append(position))
        run.finish()
    assert quiesced == [1, 2] and scratch.is_dir()
    assert stepkeep.load(root).identity == {"bits": 4}


def draws(root, crash_at=None, **keywords):
    random.seed(1), np.random.seed(1), torch.manual_seed(1)
    with stepkeep.Run(root, 3, **keywords) as run:
        set_up = random.random(), np.random.randn(), torch.rand(1).item()
        for step in run:
            if step.index == crash_at:
                raise Crash
            run.state[step.name] = random.gauss(), np.random.randn(), torch.rand(1).item()
    return set_up, dict(run.state), (random.random(), np.random.randn(), torch.rand(1).item())


def test_resumed_run_draws_what_a_straight_one_does(tmp_path):
    straight = draws(tmp_path / "straight")
    for name, keywords in {"saved": {}, "unsaved": {"rng": False}}.items():
        with pytest.raises(Crash):
            draws(tmp_path / name, crash_at=1, **keywords)
        assert (draws(tmp_path / name, **keywords) == straight) == (name == "saved")
    # No step is left, and what follows the loop draws the same all the same.
    assert draws(tmp_path / "straight") == straight


def test_random_state_that_cannot_be_restored_raises(tmp_path):
    draws(tmp_path / "without", rng=False)
    with pytest.raises(stepkeep.Mismatch, match="no random state"):
        draws(tmp_path / "without")
    draws(tmp_path / "with")
    usual = np.random.get_bit_generator()
    np.random.set_bit_generator(np.random.PCG64())
    try:
        with pytest.raises(stepkeep.Error, match="numpy generator cannot be restored"):
            draws(tmp_path / "with")
    finally:
        np.random.set_bit_generator(usual)


def test_commit_waits_for_deferred_work_which_may_assign_artifacts(root):
    go = threading.Event()

    def pack(name):
        go.wait()
        run.artifacts[name] = name.encode()

    with ThreadPoolExecutor() as pool, stepkeep.Run(root, 2, interval="step:2") as run:
        for step in run:
            run.defer(pool.submit(pack, step.name))
            if step.index:
                threading.Timer(0.05, go.set).start()
    assert sorted(stepkeep.load(root).artifacts) == ["0", "1"]


def test_failed_deferred_work_is_raised_as_it_is_and_publishes_nothing(root):
    with pytest.raises(Crash), stepkeep.Run(root, 3) as run:
        for step in run:
            future = Future()
            future.set_exception(Crash()) if step.index else future.set_result(None)
            run.defer(future)
    assert stepkeep.load(root).cursor == 1


class Method(enum.Enum):
    GPTQ = "gptq"


class Name(str):
    pass


def test_identity_takes_settings_as_programs_hold_them(root):
    settings = dataclasses.make_dataclass("Settings", ["sym"])(True)
    rich = [
        (1, 2),
        Path("a/b"),
        Method.GPTQ,
        torch.float16,
        np.float16,
        Name("x"),
        {2, 1},
        settings,
    ]
    plain = [[1, 2], "a/b", "gptq", "torch.float16", "float16", "x", [1, 2], {"sym": True}]
    count(root, identity={"b": rich, "a": np.int64(3)})
    assert stepkeep.load(root).identity == {"a": 3, "b": plain}
    assert count(root, identity={"a": 3, "b": plain}) == []
    with pytest.raises(stepkeep.Invalid, match=r'identity\["data"\] is a torch\.Tensor'):
        count(root, identity={"data": torch.ones(1)})


def test_mismatch_names_the_path_and_both_values(root):
    count(root, identity={"quantization": {"bits": 4}, "torch": "2.1"})
    changed = {"quantization": {"bits": 8}, "torch": "2.2"}
    with pytest.raises(stepkeep.Mismatch, match="bits: checkpoint has 4, this run has 8") as error:
        count(root, identity=changed, allow_changes="torch")
    assert error.value.differences == {"quantization.bits": ("4", "8")}
    assert count(root, identity=changed, allow_changes=["torch", "*.bits"]) == []


def test_devices_are_recorded_and_compared(root):
    count(root, devices={"quantize": [torch.device("cpu")]})
    with pytest.raises(stepkeep.Mismatch, match=r"devices\.pools\.quantize"):
        count(root, devices={"quantize": ["mps"]})


def test_each_refusal_has_its_exception(root, tmp_path):
    with pytest.raises(stepkeep.NotFound):
        count(root, resume="required")
    with stepkeep.Run(root), pytest.raises(stepkeep.Busy, match="in use by pid") as busy:
        count(root)
    assert pickle.loads(pickle.dumps(busy.value)).pid == busy.value.pid > 0
    count(root)
    with pytest.raises(stepkeep.Exists, match="already holds a checkpoint"):
        count(root, resume="never")
    with pytest.raises(OSError, match=r"^cannot open the root") as storage:
        count(root / "CURRENT" / "below")
    assert isinstance(storage.value, stepkeep.StorageError) and storage.value.errno == errno.ENOTDIR
    (root / "CURRENT").write_bytes(b"")
    with pytest.raises(stepkeep.Corrupt, match="CURRENT is empty"):
        count(root)
    with pytest.raises(stepkeep.Fenced), stepkeep.Run(tmp_path / "taken", 2) as run:
        (tmp_path / "taken" / "work").rename(tmp_path / "gone")
        for step in run:
            step.skip()


BAD = {
    "not an interval": {"interval": "5.5"},
    "interval must be a count of steps": {"interval": 0.5},
    "not a resume policy": {"resume": "yes"},
    "keep_last is 1": {"keep_last": 1},
    "keep_every must be a whole number": {"keep_every": -1},
    "same-model": {"device_check": "loose"},
    "not a signal": {"stop_signals": ["TREM"]},
    "cannot be handled": {"stop_signals": "KILL"},
    "fixed order": {"steps": {"a", "b"}},
    "limit of 1000000 steps": {"steps": 10**12},
    "identity must be a dict": {"identity": [1]},
    "not a deadline": {"deadline": "soon"},
    "deadline_margin must be seconds": {"deadline_margin": -1},
    "`raise` or `continue`": {"on_commit_error": "ignore"},
    "an adapter needs": {"adapter": object()},
}


@pytest.mark.parametrize("message", BAD)
def test_bad_keywords_are_refused_clearly(root, message):
    with pytest.raises(stepkeep.Invalid, match=message):
        count(root, **BAD[message])
    assert not any(root.glob("objects/*"))


def test_events_reach_the_logger_and_the_listener(root, caplog):
    heard = []
    with caplog.at_level(logging.INFO, "stepkeep"):
        count(root, steps=2, on_event=heard.append)
    commit = ["checkpoint_capture_begin", "checkpoint_committed"]
    assert [record.event for record in caplog.records] == ["checkpoint_prepare", *commit * 2]
    assert [(event.name, event.cursor) for event in heard] == [
        (r.event, r.cursor) for r in caplog.records
    ]
    assert heard[-1].detail["bytes_written"] > 0


class Counter:
    """An adapter whose state is no dict."""

    def __init__(self):
        self.total, self.artifacts, self.calls = 0, {}, []

    def capture(self):
        self.calls.append(("capture", threading.current_thread(), torch.is_grad_enabled()))
        return (self.total,), self.artifacts

    def restore(self, state, artifacts):
        (self.total,), self.artifacts = state, artifacts

    def committed(self, artifacts):
        self.calls.append(("committed", threading.current_thread(), torch.is_grad_enabled()))


def test_adapter_saves_a_complete_map_and_is_called_on_the_loops_thread(root):
    for crash_at in (2, None):
        counter = Counter()
        with torch.no_grad(), pytest.raises(Crash), stepkeep.Run(root, 4, adapter=counter) as run:
            for step in run:
                if step.index == crash_at:
                    raise Crash
                counter.total += 1
                counter.artifacts.pop(str(step.index - 3), None)
                counter.artifacts[step.name] = step.name.encode()
            raise Crash
    assert counter.calls == [
        (name, threading.current_thread(), False) for name in ["capture", "committed"] * 2
    ]
    snapshot = stepkeep.load(root)
    assert (snapshot.state, list(snapshot.artifacts)) == ((4,), ["1", "2", "3"])
    with pytest.raises(stepkeep.Invalid, match="adapter"):
        run.state  # noqa: B018


def test_exception_from_committed_reaches_the_caller(root):
    class Failing(Counter):
        def committed(self, artifacts):
            raise Crash

    with pytest.raises(Crash), stepkeep.Run(root, 3, adapter=Failing()) as run:
        list(run)
    assert stepkeep.load(root).cursor == 1


def test_pool_that_drains_the_run_marks_no_step_done(root):
    def drained(run):
        for step in run:
            worker = threading.Thread(target=lambda: run.state.get("x"))
            worker.start()
            worker.join()
            yield step

    with pytest.raises(stepkeep.Invalid, match="pool"), stepkeep.Run(root, 3) as run:
        list(drained(run))
    assert not any(root.glob("objects/*"))


def test_deferred_failure_ends_the_run_before_a_commit_is_due(root):
    failed = Future()
    failed.set_exception(Crash())
    with pytest.raises(Crash), stepkeep.Run(root, 9, interval="step:9") as run:
        for _ in run:
            run.defer(failed)
    assert run.cursor == 0


def test_writes_that_no_step_will_save_warn(root):
    count(root)
    with pytest.warns(stepkeep.RunWarning) as seen, stepkeep.Run(root, 4) as run:
        run.artifacts["early"] = b"x"
        assert list(run) == []
        run.state["late"] = 1
    assert ["early" in str(w.message) for w in seen] == [True, False]


def test_signal_handlers_go_when_the_loop_ends(root):
    before = signal.getsignal(signal.SIGTERM)
    with stepkeep.Run(root, 1, stop_signals=["TERM"]) as run:
        for step in run:
            assert signal.getsignal(signal.SIGTERM) is not before
            step.skip()
        assert signal.getsignal(signal.SIGTERM) is before


def test_other_thread_reads_the_newest_artifact_throughout_a_boundary(root):
    seen = []

    def read():
        value = run.artifacts["a"]
        seen.append(value if isinstance(value, bytes) else value.read())

    def read_at_each_return(frame, event, _):
        if event == "return" and frame.f_code.co_filename.endswith("/loop_job.py"):
            thread = threading.Thread(target=read)
            thread.start()
            thread.join()

    with stepkeep.Run(root) as run:
        run.start(3)
        for index in range(3):
            run.artifacts["a"] = value = b"%d" % index
            seen.clear()
            sys.setprofile(read_at_each_return)
            try:
                run.boundary(index)
            finally:
                sys.setprofile(None)
            assert set(seen) == {value} and isinstance(run.artifacts["a"], stepkeep.Stored)


def test_run_that_found_its_root_busy_can_be_entered_later(root):
    waiting = stepkeep.Run(root, 1)
    with stepkeep.Run(root), pytest.raises(stepkeep.Busy):
        waiting.__enter__()
    with waiting as run:
        for step in run:
            run.artifacts[step.name] = b"x"
    assert list(stepkeep.load(root).artifacts) == ["0"]


def test_finish_does_nothing_after_an_enter_that_failed(root):
    waiting = stepkeep.Run(root, 1)
    with stepkeep.Run(root), pytest.raises(stepkeep.Busy):
        waiting.__enter__()
    assert waiting.finish() is None


def test_program_can_go_on_unsaved_after_a_failed_start(root):
    with stepkeep.Run(root, 1, identity={"bits": 4}) as run:
        for _ in run:
            run.state["x"] = 0
    with stepkeep.Run(root) as run:
        with pytest.raises(stepkeep.Mismatch):
            run.start(1, identity={"bits": 8})
        run.state["x"], run.artifacts["a"] = 1, b"1"
        assert (dict(run.state), list(run.artifacts)) == ({"x": 1}, ["a"])
    assert stepkeep.load(root).state == {"x": 0}


def test_cursor_counts_the_step_during_its_capture_and_not_after_that_failed(root):
    seen = []

    class Failing(Counter):
        def capture(self):
            seen.append(run.cursor)
            if run.cursor == 2:
                raise Crash
            return super().capture()

    with pytest.raises(Crash), stepkeep.Run(root, 3, adapter=Failing()) as run:
        list(run)
    assert (seen, run.cursor) == ([1, 2], 1)
