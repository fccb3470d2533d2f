"""Signals, kills, forks and imports, each in a process of its own."""

import os
import pty
import signal
import subprocess
import termios
from pathlib import Path

import pytest
import stepkeep

REPOSITORY = Path(__file__).parents[2]


def output(process, code=0):
    out, err = process.communicate()
    assert process.returncode == code, out + err
    return out.splitlines(), err.splitlines()


def stand_in(tmp_path, name, code):
    """Compiles a small C library."""
    (tmp_path / "stand_in.c").write_text(code)
    subprocess.run(["cc", "-shared", "-fPIC", "-o", name, "stand_in.c"], cwd=tmp_path, check=True)
    return str(tmp_path / name)


def test_a_run_needs_and_imports_neither_torch_nor_numpy(start):
    code = """
        import stepkeep.gptqmodel, stepkeep.testing
        for _ in range(2):
            with stepkeep.Run("ckpt", 1) as run:
                for step in run:
                    run.state["x"] = run.artifacts["x"] = b"x"
        print(stepkeep.load("ckpt").state, {"torch", "numpy", "gptqmodel"} & set(sys.modules))
    """
    assert output(start(code)) == (["{'x': b'x'} set()"], [])


def test_type_stubs_match_the_native_module(start):
    output(
        start(
            "from mypy.stubtest import main; sys.exit(main())",
            "stepkeep._native",
            "--mypy-config-file",
            REPOSITORY / "pyproject.toml",
        )
    )


@pytest.mark.parametrize("name", ["TERM", "INT", "USR1"])
def test_signal_stops_with_one_line_and_exit_code_75(start, root, name):
    code = """
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signals = ("TERM", "INT", "USR1")
        with stepkeep.Run("ckpt", 5, interval="step:9", stop_signals=signals) as run:
            for step in run:
                if step.index == 1:
                    signal.raise_signal(signal.Signals["SIG" + sys.argv[1]])
                run.state["last"] = step.index
    """
    line = "stepkeep: stopped after 2 steps (signal); run the same command again to resume"
    assert output(start(code, name), 75) == ([], [line])
    assert stepkeep.load(root).state == {"last": 1}


def test_programs_own_handler_is_still_called_and_is_put_back(root):
    calls = []
    before = signal.signal(signal.SIGUSR1, own := lambda number, _: calls.append(number))
    try:
        with (
            pytest.raises(stepkeep.Stopped),
            stepkeep.Run(root, 3, stop_signals=["SIGUSR1"]) as run,
        ):
            for step in run:
                signal.raise_signal(signal.SIGUSR1)
                step.skip()
        assert calls == [signal.SIGUSR1] and signal.getsignal(signal.SIGUSR1) is own
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_second_ctrl_c_interrupts_at_once(start):
    code = """
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with stepkeep.Run("ckpt", 5, stop_signals=["INT"]) as run:
            for step in run:
                for count in (1, 2):
                    signal.raise_signal(signal.SIGINT)
                    print(count)
    """
    out, err = output(start(code), -signal.SIGINT)
    assert (out, err[-1]) == (["1"], "KeyboardInterrupt")


HANGING_SYNC = """
    #include <unistd.h>
    int fsync(int file) { while (access("hang", F_OK) == 0) usleep(1000); return 0; }
"""


@pytest.mark.parametrize("background", [False, True])
def test_other_threads_run_and_ctrl_c_works_while_the_disk_hangs(start, root, tmp_path, background):
    code = """
        import threading
        signal.signal(signal.SIGINT, signal.default_int_handler)

        def interrupt():
            time.sleep(0.3)
            os.kill(os.getpid(), signal.SIGINT)

        data = bytearray(1_000_000)
        try:
            with stepkeep.Run("ckpt", 5, background=sys.argv[1] == "True") as run:
                for step in run:
                    run.artifacts[step.name] = data
                    run.state["last"] = step.index
                    run.flush()
                    if step.index == 1:
                        open("hang", "w").close()
                        threading.Thread(target=interrupt).start()
        except KeyboardInterrupt:
            data[0] = 1
            os.remove("hang")
            while os.listdir("ckpt/work"):
                time.sleep(0.01)
            print("interrupted")
    """
    environment = os.environ | {"LD_PRELOAD": stand_in(tmp_path, "hang.so", HANGING_SYNC)}
    assert output(start(code, background, env=environment))[0] == ["interrupted"]
    assert stepkeep.load(root).state == {"last": 0}


def test_full_disk_is_an_oserror_after_which_a_driven_loop_may_go_on(start, root):
    code = """
        import resource
        data = bytearray(1_000_000)
        with stepkeep.Run("ckpt", background=False) as run:
            run.start(2)
            run.artifacts["first"] = data
            resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, resource.RLIM_INFINITY))
            try:
                run.boundary(0)
            except OSError as error:
                print(os.strerror(error.errno))
            data[0] = 1
            resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
            run.boundary(1)
    """
    assert output(start(code))[0] == ["File too large"]
    assert stepkeep.load(root).artifacts["first"].read() == bytes(1_000_000)


def test_forked_child_cannot_commit_and_dies_of_its_signals(start, root):
    code = """
        with stepkeep.Run("ckpt", 2, stop_signals=["TERM"]) as run:
            for step in run:
                step.skip()
                if os.fork() == 0:
                    if step.index:
                        signal.raise_signal(signal.SIGTERM)
                    continue
                print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    out, err = output(start(code))
    assert out == ["1", "-15"] and "forked child cannot use it" in err[-1]
    assert stepkeep.load(root).finished


@pytest.mark.parametrize(("background", "copies"), [(False, 0), (True, 1)])
def test_tensor_is_copied_once_in_the_background_and_otherwise_not_at_all(
    start, background, copies
):
    code = """
        import resource, numpy
        peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        with stepkeep.Run("ckpt", 3, background=sys.argv[1] == "True") as run:
            run.state["hidden"] = numpy.ones((4096, 4096)).T
            before = peak()
            for step in run:
                run.state["hidden"] += 1
        print(round((peak() - before) / 128))
    """
    # Started from a shell, so that it does not inherit this process's peak.
    process = start(
        "import subprocess; subprocess.run([sys.executable, '-c', *sys.argv[1:]])",
        "import sys, stepkeep\nif 1:" + code,
        background,
    )
    assert output(process)[0] == [str(copies)]


def test_bar_starts_at_the_resumed_step_and_only_on_a_terminal(start):
    code = """
        with stepkeep.Run("ckpt", 7, progress=True) as run:
            for step in run:
                step.skip()
                if step.index == 2:
                    run.request_stop()
    """
    assert len(output(start(code), 75)[1]) == 1
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    assert start(code, stderr=terminal, env=os.environ | {"TERM": "xterm"}).wait() == 0
    shown = os.read(screen, 65536).decode()
    assert "3/7" in shown and "7/7" in shown and "0/7" not in shown


CUDA = """
    #include <stdlib.h>
    #include <string.h>
    int cuInit(unsigned flags) { return 0; }
    int cuGetErrorName(int error, const char **name) { return 1; }
    int cuDeviceGetCount(int *count) { *count = 1; return 0; }
    int cuDeviceGet(int *device, int index) { *device = index; return 0; }
    int cuDeviceGetName(char *name, int room, int device) { strcpy(name, "Stand-in"); return 0; }
    int cuDeviceGetAttribute(int *value, int which, int device) { *value = 9; return 0; }
    int cuDeviceGetUuid_v2(char *uuid, int device) { memset(uuid, *getenv("CARD"), 16); return 0; }
"""


@pytest.mark.parametrize("devices", [None, {"quantize": ["cuda:0"]}])
def test_gpus_are_recorded_and_checked_on_resume(start, tmp_path, devices):
    code = f"""
        from types import SimpleNamespace as Stub
        with stepkeep.Run("ckpt", 2, rng=False, devices={devices}, device_check=sys.argv[1]) as run:
            for step in run:
                step.skip()
                sys.modules["torch"] = Stub(
                    cuda=Stub(is_initialized=lambda: True, device_count=lambda: 0),
                    version=Stub(hip=None),
                    backends=Stub(mps=Stub(is_available=bool)),
                    _C=Stub(_cuda_hasPrimaryContext=bool),
                )
    """
    stand_in(tmp_path, "libcuda.so.1", CUDA)

    def on(card, check="strict"):
        return start(code, check, env=os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "CARD": card})

    assert output(on("a")) == output(on("a")) == ([], [])
    assert "devices.gpus.0.uuid" in "".join(output(on("b"), 1)[1])
    assert "may not be bit-exact" in output(on("b", "same-model"))[1][0]
