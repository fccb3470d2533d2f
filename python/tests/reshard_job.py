"""A job for torchrun that divides its batches among the ranks: ROOT STEPS OPTIONS."""

import json
import os
import signal
import sys

import stepkeep
import torch
import torch.distributed as dist
from torch import nn

BATCHES = 7

root, steps, options = sys.argv[1], int(sys.argv[2]), json.loads(sys.argv[3])
dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()


def say(**facts):
    os.write(1, json.dumps(facts).encode() + b"\n")


def kill_at(point):
    if options.get("kill") == point and rank == size - 1:
        os.kill(os.getpid(), signal.SIGKILL)


def reshard(*arguments):
    share = stepkeep.split_batches("hidden", shared="done")(*arguments)
    kill_at("reshard")
    return share


# Whole numbers, so that a sum does not depend on its order.
model = nn.Sequential(*(nn.Module() for _ in range(steps)))
for layer in model:
    layer.register_buffer("total", torch.zeros((), dtype=torch.int64))
own = list(range(rank, BATCHES, size))
keywords = {"group": dist.group.WORLD, "per_rank": "own", "replay": True} | options.get("run", {})
if options.get("reshard", True):
    keywords["reshard"] = reshard
try:
    with stepkeep.Run(root, steps, {"own": own}, background=False, **keywords) as run:
        say(resumed=run.cursor)
        run.track(model, strict=True)
        run.state.setdefault("hidden", [torch.full([70_000], 10**batch) for batch in own])
        for step in run:
            if not step.reused:
                total = torch.tensor(sum(int(batch[0]) for batch in run.state["hidden"]))
                dist.all_reduce(total)
                step.module.total += total
                run.artifacts[f"total/{step.name}"] = str(int(total)).encode()
                step.log(ranks=size)
            run.state.update(done=step.index, hidden=[batch * 2 for batch in run.state["hidden"]])
            kill_at(step.index)
    say(totals=[int(layer.total) for layer in model])
except stepkeep.Error as error:
    say(error=str(error))
dist.destroy_process_group()
