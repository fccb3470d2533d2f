"""What `run.track` costs at a boundary for a model of 50,000 tensors.

    .venv/bin/python benches/tracking.py

The model has the shape of a mixture of experts: each expert is three linear layers, so there is
more than one module to a tensor. The steps name small modules, so that what is timed is the search
for changes elsewhere, and not the writing.
"""

import argparse
import statistics
import tempfile
import time
from typing import Any

import stepkeep
import torch
from compressed_tensors.offload import offload_module
from torch import nn

LAYERS, STEPS = 50, 12


def build(tensors: int, width: int) -> Any:
    def linear() -> Any:
        made = nn.Linear(width, width, bias=False, device="meta", dtype=torch.bfloat16)
        made.weight = nn.Parameter(pattern.clone())
        return made

    def layer() -> Any:
        experts = [
            nn.Sequential(linear(), linear(), linear()) for _ in range(tensors // LAYERS // 3)
        ]
        return nn.ModuleDict({"norm": nn.RMSNorm(width), "experts": nn.ModuleList(experts)})

    pattern = torch.randn(width, width, dtype=torch.bfloat16)
    return nn.Sequential(*(layer() for _ in range(LAYERS)))


def seconds_per_boundary(model: Any, *, tracks: bool) -> list[float]:
    times, names = [], [f"{i}.norm" for i in range(STEPS)]
    with tempfile.TemporaryDirectory() as root, stepkeep.Run(root, names) as run:
        if tracks:
            run.track(model, strict=True)
        for i in range(run.start(), STEPS):
            model[i]["experts"][0][0].weight.data.mul_(2)
            run.flush()
            began = time.perf_counter()
            run.boundary(i)
            times.append(time.perf_counter() - began)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensors", type=int, default=50_000)
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--offload", choices=["cpu", "disk"], help="with compressed-tensors")
    args = parser.parse_args()
    model = build(args.tensors, args.width)
    size = sum(tensor.nbytes for tensor in model.parameters()) / 2**30
    modules = len(list(model.modules()))
    print(f"{len(model.state_dict()):,} tensors in {modules:,} modules, {size:.1f} GiB")
    listings = []
    for _ in range(STEPS):
        began = time.perf_counter()
        model.state_dict()
        listings.append(time.perf_counter() - began)
    with tempfile.TemporaryDirectory() as folder:
        if args.offload:
            keywords = {"offload_dir": folder} if args.offload == "disk" else {}
            for module in model.modules():
                offload_module(module, "cpu", args.offload, **keywords)
        report(model, listings)


def report(model: Any, listings: list[float]) -> None:
    rows = {
        "model.state_dict()": listings,
        "a boundary without track": seconds_per_boundary(model, tracks=False),
        "a boundary with track": seconds_per_boundary(model, tracks=True),
    }
    for name, times in rows.items():
        median, ratio = (
            statistics.median(times),
            statistics.median(times) / statistics.median(listings),
        )
        print(f"{name:26} median {median:.3f} s, longest {max(times):.3f} s, {ratio:.2f}×")


if __name__ == "__main__":
    main()
