import json
import os
import signal
import subprocess
import sys
import textwrap
import time
import uuid

import pytest
import seaweed
import stepkeep
from real_model import MODEL

pytest.register_assert_rewrite("mirror_jobs")

# A shell's background job ignores SIGINT, and so would every process that the tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def root(tmp_path):
    return tmp_path / "ckpt"


@pytest.fixture
def command(tmp_path):
    """Runs the package's `stepkeep` command with `--json`, and returns its report or its error."""

    def run(*words, code=0):
        program = [sys.executable, "-m", "stepkeep", "--json", *map(str, words)]
        ran = subprocess.run(program, cwd=tmp_path, capture_output=True, text=True, input="")
        assert ran.returncode == code, ran
        report = json.loads(ran.stdout)
        return ran.stderr if list(report) == ["error"] else report

    return run


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with seaweed.Server(tmp_path_factory.mktemp("seaweed")) as server:
        yield server


@pytest.fixture
def cloud(monkeypatch, tmp_path):
    """Sets variables, in an environment that leads to no real account."""
    for name in os.environ.keys() - seaweed.without_clouds().keys():
        monkeypatch.delenv(name)

    def set_variables(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    set_variables(
        AWS_CONFIG_FILE=tmp_path / "aws-config",
        AWS_SHARED_CREDENTIALS_FILE=tmp_path / "aws-credentials",
        NO_PROXY="127.0.0.1",
    )
    return set_variables


@pytest.fixture
def url(server, cloud):
    """A new place on the server, which is the only one that the environment leads to."""
    cloud(**server.variables)
    return f"s3://{seaweed.BUCKET}/{uuid.uuid4().hex}"


@pytest.fixture
def resumed(root):
    """Saves a state, and returns it as a resumed run sees it."""

    def save_and_resume(state, **keywords):
        with stepkeep.Run(root, 1, **keywords) as run:
            for _ in run:
                run.state.update(state)
        with stepkeep.Run(root, 1, **keywords) as run:
            return dict(run.state)

    return save_and_resume


@pytest.fixture
def start(tmp_path):
    """Starts Python on some code or a script. Whatever still runs at the end is killed."""
    processes = []

    def start_python(code, *arguments, **keywords):
        prelude = "import os, signal, sys, time, stepkeep\n"
        program = ["-c", prelude + textwrap.dedent(code)] if isinstance(code, str) else [code]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        command = [sys.executable, "-u", *program, *map(str, arguments)]
        processes.append(subprocess.Popen(command, cwd=tmp_path, text=True, **pipes | keywords))
        return processes[-1]

    yield start_python
    for process in processes:
        process.kill()
        process.wait()


@pytest.fixture
def wait_for_commit():
    def wait(process, root):
        """Returns once the root lists a generation that it did not list before."""

        def listed():
            current = root / "CURRENT"
            return (
                current.read_text().partition("[")[2].partition("]")[0] if current.exists() else ""
            )

        before = listed()
        while listed() == before:
            assert process.poll() is None, "it ended without a commit"
            time.sleep(0.005)

    return wait


@pytest.fixture(scope="session")
def small_model(tmp_path_factory):
    """The first four layers of a real model, as a folder of real files."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder = tmp_path_factory.mktemp("model")
    AutoModelForCausalLM.from_pretrained(MODEL, num_hidden_layers=4).save_pretrained(folder)
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    return folder
