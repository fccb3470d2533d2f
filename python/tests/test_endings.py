"""However a run ends, its root is free, the signal handlers are back, and the process lives."""

import gc
import itertools
import os
import signal
import sys
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
import stepkeep
from test_processes import HANGING_SYNC, output, stand_in

PACKAGE = str(Path(stepkeep.__file__).parent)


def is_released(root):
    return not any(root.glob("work/*/LEASE")) and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def test_dropped_run_is_closed_at_once_and_its_artifacts_still_read(root):
    run = stepkeep.Run(root, 3, stop_signals="TERM").__enter__()
    run.start()
    artifacts = run.artifacts
    artifacts["a"] = b"a"
    run.boundary(0)
    run.flush()
    assert not is_released(root)
    del run
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    with stepkeep.Run(root):
        assert artifacts["a"].read() == b"a"


def test_dropped_run_that_its_adapter_and_listener_refer_to_is_collected(root):
    class Job:
        def __init__(self):
            self.run = stepkeep.Run(root, 3, adapter=self, on_event=self.hear, stop_signals="TERM")

        capture = restore = hear = lambda *_: None

    Job().run.__enter__()
    gc.collect()
    with stepkeep.Run(root):
        assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def test_run_that_is_dropped_on_its_own_commit_thread_is_waited_for_by_the_next(root):
    runs, left, dropping = [], threading.Event(), threading.Event()

    def drop(event):
        if event.name == "checkpoint_committed":
            left.wait()
            threading.Timer(0.2, dropping.set).start()
            runs.clear()

    runs.append(stepkeep.Run(root, 3, on_event=drop).__enter__())
    runs[0].start()
    runs[0].boundary(0)
    left.set()
    dropping.wait()
    with stepkeep.Run(root) as run, pytest.warns(stepkeep.RunWarning):
        assert run.start(3) == 1
        run.finish()


def test_run_that_ends_on_another_thread_puts_the_handlers_back(root):
    with ExitStack() as stack:
        stack.enter_context(stepkeep.Run(root, stop_signals="TERM"))
        thread = threading.Thread(target=stack.close)
        thread.start()
        thread.join()
        assert is_released(root)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_runs_that_overlap_end_in_any_order(tmp_path, order):
    runs = [stepkeep.Run(tmp_path / str(n), stop_signals="TERM").__enter__() for n in range(3)]
    for number in order[:2]:
        runs[number].__exit__(None, None, None)
    signal.raise_signal(signal.SIGTERM)
    assert [run.stop_requested for run in runs] == [n == order[2] for n in range(3)]
    runs[order[2]].__exit__(None, None, None)
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def test_handler_that_the_program_puts_back_after_the_run_swallows_nothing(start):
    code = """
        with stepkeep.Run("ckpt", stop_signals="TERM"):
            saved = signal.signal(signal.SIGTERM, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, saved)
        signal.raise_signal(signal.SIGTERM)
    """
    output(start(code), -signal.SIGTERM)


@pytest.mark.filterwarnings("ignore::stepkeep.RunWarning")
@pytest.mark.parametrize("fails", [False, True])
def test_interrupt_at_any_call_of_the_runs_own_code_releases_it(tmp_path, fails):
    """Python takes a signal where a function begins, and where a native one returns."""
    own = {f"{PACKAGE}/_loop/{name}.py" for name in ("run", "attempt", "signal_handlers")}

    def interrupt(frame, event, _):
        nonlocal left
        # Closing a generator counts as a call, but Python takes no signal there.
        is_point = event == "c_return" or (event == "call" and frame.f_code.co_name != "_steps")
        if is_point and frame.f_code.co_filename in own:
            left -= 1
            if left < 0:
                raise KeyboardInterrupt

    for point in itertools.count():
        root, left, interrupted = tmp_path / str(point), point, False
        run = stepkeep.Run(root, 1, stop_signals="TERM", watch=False, rng=False)
        try:
            sys.setprofile(interrupt)
            with suppress(ZeroDivisionError), run:
                for _ in run:
                    run.state["x"] = 1 / (not fails)
        except KeyboardInterrupt:
            interrupted = True
        finally:
            sys.setprofile(None)
        assert is_released(root) and interrupted == (left < 0), point
        if not interrupted:
            break
    assert point > 30


def test_interrupted_boundary_returns_only_once_it_has_let_go_of_an_array(start, root, tmp_path):
    code = """
        import numpy, threading
        def interrupt(*_):
            if armed:
                raise KeyboardInterrupt
        signal.signal(signal.SIGINT, interrupt)

        def press_and_release():
            for _ in range(5):
                time.sleep(0.4)
                os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.1)
            os.remove("hang")

        armed = True
        try:
            with stepkeep.Run("ckpt", 3, background=False) as run:
                for step in run:
                    run.artifacts["a"] = {"a": numpy.ones(1 << 18)}
                    open("hang", "w").close()
                    threading.Thread(target=press_and_release).start()
        except KeyboardInterrupt:
            armed = False
            print(os.path.exists("hang"), os.listdir("ckpt/work"))
    """
    environment = os.environ | {"LD_PRELOAD": stand_in(tmp_path, "hang.so", HANGING_SYNC)}
    assert output(start(code, env=environment))[0] == ["False []"]


UNDER_A_DAEMON = """
    import threading
    from types import SimpleNamespace
    inside = threading.Event()

    def for_ever(*_):
        inside.set()
        while True:
            time.sleep(0.001)

    def loop(each, **keywords):
        with stepkeep.Run("ckpt", 10_000, **keywords) as run:
            for step in run:
                each(run, step)

    def watch():
        board = stepkeep.workers.Board()
        worker = board.register()
        stepkeep.workers.Watchdog(board, on_change=for_ever).check()

    class SlowExit:
        def __del__(self, sleep=time.sleep):
            sleep(0.2)

    sys.modules["slow"] = SlowExit()
    threading.Thread(target=lambda: eval(sys.argv[1]), daemon=True).start()
    inside.wait()
"""


@pytest.mark.parametrize(
    "work",
    [
        "loop(lambda run, step: (step.skip(), inside.set()), background=False)",
        "loop(lambda run, step: for_ever())",
        "loop(lambda run, step: run.defer(SimpleNamespace(result=for_ever)))",
        "watch()",
    ],
)
def test_interpreter_exits_quietly_under_a_daemon_thread(start, root, work):
    assert output(start(UNDER_A_DAEMON, work)) == ([], [])
    assert not any(root.glob("work/*/LEASE"))


def test_exit_lands_the_commit_in_flight_after_every_exit_handler(start, root, tmp_path):
    script = tmp_path / "job.py"
    script.write_text(
        "import atexit\n"
        "atexit.register(lambda: run.boundary(0))\n"
        "import stepkeep\n"
        "run = stepkeep.Run('ckpt', 3).__enter__()\n"
        "run.start()\n"
    )
    assert output(start(script)) == ([], [])
    assert is_released(root) and stepkeep.load(root).cursor == 1
