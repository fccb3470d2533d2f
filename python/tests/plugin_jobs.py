"""What the tests of the plug-ins share: tiny models, attempts that get killed, and comparisons.

    attempts = Attempts("llmcompressor")                      # imports once, then forks
    assert attempts.run(job, folder, kill="layer:3").code == KILLED
    assert attempts.run(job, folder).code == 0
    assert_same_model(folder / "out", straight / "out")

`job` is a function of a module that the child can import. It calls `reach("layer")` at the points
where it may be killed, or has `reach_on_call` wrap a function of the host so.
"""

import functools
import json
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
from dataclasses import dataclass
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

KILLED = -signal.SIGKILL
WORDS = [f"w{number}" for number in range(252)]
_PRELOAD = ["plugin_jobs", "stepkeep", "torch"]

_kill = None
_log = None
_reached = []
_starting = threading.Lock()


def tiny_model(folder, model_type="llama", *, layers=3, seed=0, dtype="bfloat16", **config):
    """Saves a random model of width 128, with a word-level tokenizer, and returns its folder."""
    import tokenizers
    import torch
    import transformers

    special = {"unk_token": "<unk>", "pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    vocabulary = {word: number for number, word in enumerate([*special.values(), *WORDS])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder)
    sizes = {
        "vocab_size": len(vocabulary),
        "hidden_size": 128,
        "intermediate_size": 128,
        "num_hidden_layers": layers,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "head_dim": 32,
        "max_position_embeddings": 256,
        "pad_token_id": 1,
        "bos_token_id": 2,
        "eos_token_id": 3,
    }
    settings = transformers.AutoConfig.for_model(model_type, **sizes | config)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = transformers.AutoModelForCausalLM.from_config(settings, dtype=getattr(torch, dtype))
    model.save_pretrained(folder)
    return folder


def texts(rows=8, length=32, seed=0):
    """Calibration rows of `length` tokens. With `seed=None` the global generator draws them."""
    generator = random if seed is None else random.Random(seed)
    return [" ".join(generator.choices(WORDS, k=length)) for _ in range(rows)]


def reach(point):
    """Notes that the attempt has come to a point, and sends the signal if that is due here."""
    _reached.append(point)
    if _log is not None:
        with open(_log, "a") as log:
            print(point, file=log)
    if _kill is not None and _kill[:2] == (point, _reached.count(point)):
        os.kill(os.getpid(), _kill[2])


def reach_on_call(owner, name, point):
    """Makes each call of a function or a plain method reach `point` first."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def reaching(*arguments, **keywords):
        reach(point)
        return original(*arguments, **keywords)

    setattr(owner, name, reaching)


def run_top_in_a_layer(root, frame, model):
    def run_top(*_):
        if not frame.exists():
            top = [sys.executable, "-m", "stepkeep", "--json", "top", root]
            frame.write_bytes(subprocess.check_output(top))

    model.model.layers[1].mlp.register_forward_hook(run_top)


def kill_at(kill, by=signal.SIGKILL):
    """`kill` is `"layer"` for the first time that this point is reached, `"layer:3"` the third."""
    global _kill
    point, _, count = (kill or "").partition(":")
    _kill = (point, int(count or 1), by) if kill else None


@dataclass
class Ended:
    code: int
    """The exit code, or minus the signal."""
    reached: list
    output: str

    def __repr__(self):
        return f"<exit code {self.code} after {self.reached}: {self.output[-200:]}>"


class Attempts:
    """Runs functions in processes of their own, forked from one that has imported `modules`."""

    def __init__(self, *modules):
        # A process has one fork server, which reads this list when it starts. Modules that are
        # named later are imported by each attempt instead.
        _PRELOAD.extend(modules)
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(_PRELOAD)

    def run(self, job, *arguments, kill=None, by=signal.SIGKILL, **keywords):
        """Calls `job(*arguments, **keywords)`, which gets the signal `by` at the point `kill`."""
        with tempfile.TemporaryDirectory() as folder:
            log, output = Path(folder, "reached"), Path(folder, "output")
            log.touch()
            call = functools.partial(job, *arguments, **keywords)
            process = self._context.Process(
                target=_attempt, args=(call, kill, by, log, output, _start_server())
            )
            process.start()
            try:
                process.join()
            finally:
                process.kill()
            text = output.read_text(errors="replace") if output.exists() else ""
            # pytest shows this in full if the test fails.
            print(f"exit code {process.exitcode}:\n{text[-3000:]}")
            return Ended(process.exitcode, log.read_text().splitlines(), text)


def _start_server():
    """Returns the environment for an attempt, which may have changed since the server started."""
    with _starting:
        # Without this it would not find the tests' own modules, and say nothing of that.
        with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):
            forkserver.ensure_running()
        return dict(os.environ)


def _attempt(call, kill, by, log, output, environment):
    import numpy
    import torch

    global _log
    _log = log
    kill_at(kill, by)
    os.environ.clear()
    os.environ.update(environment)
    descriptor = os.open(output, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    # As in a new process: a fork would draw what the attempt before it drew.
    random.seed()
    numpy.random.seed()
    torch.seed()
    try:
        call()
    except Exception:
        # As the interpreter would, so that a stop gives its exit code.
        sys.excepthook(*sys.exc_info())
        sys.exit(1)


def saved_tensors(folder):
    """The dtype, shape and bytes of each tensor in a saved model. None may be there twice."""
    tensors = {}
    for file in sorted(Path(folder).rglob("*.safetensors")):
        data = file.read_bytes()
        start = 8 + int.from_bytes(data[:8], "little")
        header = json.loads(data[8:start])
        for name in header.keys() - {"__metadata__"}:
            assert name not in tensors, f"{name} is stored twice"
            begin, end = header[name]["data_offsets"]
            tensors[name] = header[name]["dtype"], header[name]["shape"], data[start:][begin:end]
    assert tensors, f"{folder} holds no tensors"
    return tensors


def differing_tensors(folder, other):
    ours, theirs = saved_tensors(folder), saved_tensors(other)
    return sorted(name for name in ours.keys() | theirs if ours.get(name) != theirs.get(name))


def assert_same_model(folder, straight):
    assert not (names := differing_tensors(folder, straight)), f"{len(names)} differ: {names[:8]}"
    configs = [
        [json.loads(file.read_text()) for file in sorted(Path(top).rglob("config.json"))]
        for top in (folder, straight)
    ]
    assert configs[0] == configs[1]
