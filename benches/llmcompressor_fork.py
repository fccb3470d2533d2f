"""llm-compressor's GPTQ on a real model, forked at a layer with and without other damping.

    .venv/bin/python benches/llmcompressor_fork.py

It fails unless the earlier layers keep their bytes and are not calibrated again, every later layer
changes with the damping, and the fork with no change saves the files of its parent.
"""

import argparse
import filecmp
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import stepkeep
from llmcompressor_kills import add_sizes, quantize_to

DAMPING = "recipe.0.GPTQModifier.dampening_frac"


def job(folder: Path, name: str, damping: float) -> tuple[float, set[int]]:
    """Runs the job in the root of this name. Returns its seconds, and the layers it quantized."""
    script = [sys.executable, __file__, *sys.argv[1:], f"--root={folder / name}"]
    began = time.perf_counter()
    ran = subprocess.run([*script, f"--damping={damping}"], capture_output=True, text=True)
    if ran.returncode:
        sys.exit(ran.stderr[-4000:])
    layers = re.findall(r"Quantizing .*?model\.layers\.(\d+)", ran.stdout + ran.stderr)
    return time.perf_counter() - began, set(map(int, layers))


def changed_layers(one: Path, other: Path) -> set[int]:
    import torch
    from safetensors.torch import load_file

    ours, theirs = (load_file(folder / "model.safetensors") for folder in (one, other))
    names = (name for name in ours | theirs if not torch.equal(ours[name], theirs[name]))
    return {int(name.split(".")[2]) for name in names}


def compare(folder: Path, layer: int, layers: int) -> None:
    whole, _ = job(folder, "parent", 0.01)
    later, parent = set(range(layer, layers)), folder / "parent-out"
    for name, damping, changes in [("same", 0.01, set()), ("damped", 0.1, later)]:
        before, out = f"model.layers.{layer}", folder / f"{name}-out"
        stepkeep.fork(folder / "parent", folder / name, before=before, allow_changes=[DAMPING])
        seconds, quantized = job(folder, name, damping)
        changed = changed_layers(parent, out)
        print(f"{name}: {seconds:.0f} s, {seconds / whole:.2f} times the parent's {whole:.0f} s")
        print(f"it quantized the layers {sorted(quantized)}, and {sorted(changed)} differ")
        if (quantized, changed) != (later, changes):
            sys.exit("those are not the layers that were expected")
    _, other, unread = filecmp.cmpfiles(parent, folder / "same-out", os.listdir(parent), False)
    if other or unread:
        sys.exit(f"with no change, these files differ: {other + unread}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_sizes(parser)
    parser.add_argument("--at", type=int, default=20, help="the first layer to quantize again")
    parser.add_argument("--folder", type=Path, help="an empty folder in which the roots stay")
    parser.add_argument("--root", help=argparse.SUPPRESS)
    parser.add_argument("--damping", type=float, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.root:
        stepkeep.llmcompressor.install(options.root)
        quantize_to(Path(f"{options.root}-out"), options, dampening_frac=options.damping)
    else:
        with tempfile.TemporaryDirectory() as folder:
            compare(options.folder or Path(folder), options.at, options.layers)


if __name__ == "__main__":
    main()
