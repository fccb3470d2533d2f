"""The jobs that began the roots in `fixtures/release-*`. They use only what the release had.

A job's values must stay as they are, since those roots hold them. As a program this is one of two
ranks, for `in_ranks`.
"""

import contextlib
import dataclasses
import enum
import json
import os
import random
import subprocess
import sys
import tempfile
from collections import OrderedDict, namedtuple
from pathlib import Path

import numpy as np
import stepkeep
import torch
import torch.distributed as dist
from fixture_jobs import NAMES, build, first_format
from tracking import picture, plain

STOP_AT = 2


@dataclasses.dataclass
class Settings:
    bits: int
    damping: float


class Method(enum.Enum):
    GPTQ = "gptq"


Range = namedtuple("Range", "low high")
for cls in Settings, Method, Range:
    stepkeep.register(cls, f"release.{cls.__name__}")


def every_value():
    tied = torch.arange(6.0).view(2, 3)
    return {
        "plain": [None, True, -(2**100), -0.0, "größe", b"\r\n\0", (1, {2})],
        "keys": OrderedDict([("a", 1), (-1, 2), (True, 3)]),
        "registered": [Settings(4, 0.01), Method.GPTQ, Range(-8, 7)],
        "torch": [torch.Size([2, 3]), torch.device("cpu"), torch.bfloat16],
        "tensors": [tied.T.clone(), tied.bfloat16(), torch.nn.Parameter(tied + 1), tied > 2],
        "tied": [tied, tied],
        "numpy": [np.arange(6, dtype="i2").reshape(2, 3).T, np.float32(0.5), np.dtype("u1")],
    }


def values(root, stop=False, rank=0, **keywords):
    """Returns the cursor that it began at, and all that it ended with."""
    for seed in random.seed, np.random.seed, torch.manual_seed:
        seed(rank)
    identity = {"settings": Settings(4, 0.01), "model": Path("a/b"), "sizes": (1, 2.5)}
    with (
        contextlib.suppress(stepkeep.Stopped),
        stepkeep.Run(root, NAMES, identity, **keywords) as run,
    ):
        began = run.cursor
        if began == 0:
            run.state.update(every_value(), draws=[])
        for step in run:
            run.state["draws"] += [random.random(), np.random.random(), torch.rand(()).item()]
            run.artifacts[f"bytes/{step.name}"] = bytes([rank, step.index])
            run.artifacts[step.name] = {"w": torch.full([2], step.index + rank / 2)}
            if stop and step.index + 1 == STOP_AT:
                run.request_stop()
        state = run.state
        assert state["tied"][0] is state["tied"][1]
        artifacts = {
            name: stored.read() if "/" in name else plain(stored.tensors())
            for name, stored in run.artifacts.items()
        }
        strides = [tensor.stride() for tensor in state["tensors"]], state["numpy"][0].strides
        return began, repr([dict(state), strides, artifacts])


def tracked(root, stop=False):
    model = build()
    with contextlib.suppress(stepkeep.Stopped), stepkeep.Run(root, NAMES, rng=False) as run:
        run.track(model)
        began = run.cursor
        for step in run:
            with torch.no_grad():
                first_format(model, step)
            if stop and step.index + 1 == STOP_AT:
                run.request_stop()
        return began, picture(model)


def in_ranks(*calls):
    """Makes these calls of `values` in two ranks. Returns what each call gave on each rank."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        ranks = []
        for rank in "01":
            program = [sys.executable, __file__, folder, rank, json.dumps(calls, default=str)]
            loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
            ranks.append(subprocess.Popen(program, env=loopback, stdout=subprocess.PIPE))
            stack.enter_context(ranks[-1])
            stack.callback(ranks[-1].kill)
        return list(zip(*(json.load(rank.stdout) for rank in ranks), strict=True))


def variables(server):
    """The environment that leads to a mock of S3."""
    return {
        "AWS_ENDPOINT_URL": server.endpoint,
        "AWS_ACCESS_KEY_ID": "someone",
        "AWS_SECRET_ACCESS_KEY": "secret",
        "NO_PROXY": "127.0.0.1",
    }


def write(folder, server):
    """Begins each job in `folder`, and copies there what `server` got as their mirrors."""
    with contextlib.chdir(folder):
        values("values", stop=True, mirror="s3://bucket/values")
        tracked("tracked", stop=True)
        in_ranks({"root": "ranks", "stop": True, "mirror": "s3://bucket/ranks"})
    for key, stored in server.objects.items():
        path = folder / "bucket" / key
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(stored.data)


if __name__ == "__main__":
    meeting, rank, calls = sys.argv[1], int(sys.argv[2]), json.loads(sys.argv[3])
    dist.init_process_group("gloo", f"file://{meeting}/store", rank=rank, world_size=2)
    print(json.dumps([values(rank=rank, group=dist.group.WORLD, **call) for call in calls]))
    dist.destroy_process_group()
