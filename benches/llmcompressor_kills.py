"""llm-compressor's GPTQ on a real model, killed five times under `stepkeep run`.

    .venv/bin/python benches/llmcompressor_kills.py

It runs stock llm-compressor straight, and then the same job with the plug-in, which gets SIGKILL in
four layers and in the save. It fails unless both save the same bytes, transformers loads them, and
the checkpoint calls take under 1% of the killed run.
"""

import argparse
import filecmp
import functools
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import stepkeep

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path(__file__).parents[1] / "examples/quantize/src/calibration.txt"
KILLS = 5
CHECKPOINT_CALLS = {"Run.boundary", "Run.tick", "Tracker.compare", "Run.__exit__"}
"""Those of each layer, and the last. The others come once in an attempt, to begin or to resume."""


class Stopwatch:
    """Appends the time of each call into stepkeep to a file, which outlives a kill."""

    def __init__(self, log: Path) -> None:
        self._log, self._is_timing = log.open("a", buffering=1), False
        self.counts: dict[str, int] = defaultdict(int)

    def watch(self, owner: Any, *names: str) -> None:
        for name in names:
            label = f"{owner.__name__}.{name}" if isinstance(owner, type) else name
            setattr(owner, name, self._timed(getattr(owner, name), label))

    def _timed(self, function: Callable[..., Any], label: str) -> Callable[..., Any]:
        @functools.wraps(function)
        def timed(*arguments: Any, **keywords: Any) -> Any:
            if self._is_timing:
                return function(*arguments, **keywords)
            self._is_timing, began = True, time.perf_counter()
            try:
                return function(*arguments, **keywords)
            finally:
                self._is_timing = False
                self.counts[label] += 1
                print(json.dumps([label, time.perf_counter() - began]), file=self._log)

        return timed


def calls_in(log: Path) -> dict[str, list[float]]:
    calls = defaultdict(list)
    for label, seconds in map(json.loads, log.read_text().splitlines()):
        calls[label].append(seconds)
    return calls


def kill_when(is_due: Callable[[], bool], delay: float) -> None:
    def wait_and_kill() -> None:
        while not is_due():
            time.sleep(0.02)
        time.sleep(delay)
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=wait_and_kill, daemon=True).start()


def install_with_kills(folder: Path, layers: int) -> None:
    from stepkeep.llmcompressor import _job

    watch = Stopwatch(folder / "calls")
    watch.watch(stepkeep.Run, "__enter__", "track_changes", "start", "tick", "boundary", "__exit__")
    watch.watch(stepkeep.Tracker, "load", "compare")
    watch.watch(stepkeep.llmcompressor, "install")
    watch.watch(_job, "identity_of")
    stepkeep.llmcompressor.install(folder / "ckpt")
    attempt = len(calls_in(folder / "calls")["install"])
    if attempt < KILLS:
        # Later each time, so that the kills hit different parts of a layer.
        kill_when(lambda: watch.counts["Run.boundary"] >= layers // KILLS, 0.05 * attempt * layers)
    elif attempt == KILLS:
        kill_when((folder / "killed/config.json").exists, 0)


def quantize_to(out: Path, options: argparse.Namespace, **gptq: Any) -> None:
    import datasets
    import llmcompressor
    import transformers
    from llmcompressor.modifiers.gptq import GPTQModifier

    transformers.set_seed(0)
    load = transformers.AutoModelForCausalLM.from_pretrained
    model = load(MODEL, num_hidden_layers=options.layers)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokens = tokenizer(TEXT.read_text()).input_ids
    stride = (len(tokens) - options.tokens) // options.rows
    rows = [tokens[row * stride :][: options.tokens] for row in range(options.rows)]
    # The model's width, 576, is no multiple of the usual group of 128.
    weights = {"num_bits": 4, "strategy": "group", "group_size": 64}
    groups = {"all": {"targets": ["Linear"], "weights": weights}}
    llmcompressor.oneshot(
        model=model,
        processor=tokenizer,
        dataset=datasets.Dataset.from_dict({"input_ids": rows}),
        num_calibration_samples=options.rows,
        recipe=GPTQModifier(config_groups=groups, ignore=["lm_head"], **gptq),
    )
    model.save_pretrained(out, save_compressed=True)
    tokenizer.save_pretrained(out)


def seconds_of(job: str, folder: Path, *supervisor: str) -> float:
    script = [sys.executable, __file__, *sys.argv[1:], f"--job={job}", f"--folder={folder}"]
    began = time.perf_counter()
    ran = subprocess.run([*supervisor, *script], stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    if ran.returncode:
        sys.exit(f"{ran.stdout.decode()[-4000:]}\nthe {job} run ended with {ran.returncode}")
    return time.perf_counter() - began


def answer_of(folder: Path) -> str:
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer("The capital of France is", return_tensors="pt")
    return str(tokenizer.decode(model.generate(**prompt, max_new_tokens=6, do_sample=False)[0]))


def compare(folder: Path) -> None:
    import huggingface_hub

    huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    straight = seconds_of("straight", folder)
    supervisor = sys.executable, "-m", "stepkeep", "run", str(folder / "ckpt"), "--"
    killed = seconds_of("killed", folder, *supervisor)
    calls = calls_in(folder / "calls")
    print(f"stock, straight: {straight:.1f} s; killed: {killed:.1f} s")
    print("| call | count | s |\n|---|---|---|")
    for label, times in calls.items():
        print(f"| {label} | {len(times)} | {sum(times):.2f} |")
    checkpoints = sum(sum(calls[label]) for label in CHECKPOINT_CALLS)
    for what, spent in ("checkpoint", checkpoints), ("all", sum(map(sum, calls.values()))):
        shares = f"{spent / killed:.2%} of the killed run, {spent / straight:.2%} of the straight"
        print(f"{what} calls: {spent:.2f} s, {shares}")

    names = sorted({*os.listdir(folder / "straight"), *os.listdir(folder / "killed")})
    same, _, _ = filecmp.cmpfiles(folder / "straight", folder / "killed", names, shallow=False)
    print(f"the same bytes: {same}", flush=True)
    print(f"transformers loads it, and writes {answer_of(folder / 'killed')!r}")
    if same != names:
        sys.exit(f"these differ: {sorted({*names} - {*same})}")
    if (kills := len(calls["install"]) - 1) != KILLS:
        sys.exit(f"it was killed {kills} times, not {KILLS}")
    if checkpoints >= killed / 100:
        sys.exit("the checkpoint calls took 1% of the run or more")


def add_sizes(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--layers", type=int, default=30, choices=range(KILLS, 31), metavar="5..30")
    parser.add_argument("--rows", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=512)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_sizes(parser)
    parser.add_argument("--job", choices=["straight", "killed"], help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        if options.job == "killed":
            install_with_kills(options.folder, options.layers)
        quantize_to(options.folder / options.job, options)
    else:
        with tempfile.TemporaryDirectory() as folder:
            compare(Path(folder))


if __name__ == "__main__":
    main()
