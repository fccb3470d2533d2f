"""One rank of a job that divides its batches among the ranks."""

import json
import os

import stepkeep
import torch
import torch.distributed as dist
from plugin_jobs import reach
from torch import nn

BATCHES, STEPS = 7, 6


def say(**facts):
    os.write(1, b"said " + json.dumps(facts).encode() + b"\n")


def reshard(*arguments):
    share = stepkeep.split_batches("hidden", shared="done")(*arguments)
    reach("reshard")
    return share


def forget(*_):
    return {}, {}


def attempt(root, rank, size, meeting, own_model=False, **keywords):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=size)
    # Whole numbers, so that a sum does not depend on its order.
    model = nn.Sequential(*(nn.Module() for _ in range(STEPS)))
    for layer in model:
        layer.register_buffer("total", torch.zeros((), dtype=torch.int64))
    own = list(range(rank, BATCHES, size))
    keywords = {"reshard": reshard, "per_rank": "own", "group": dist.group.WORLD} | keywords
    with stepkeep.Run(root, STEPS, {"own": own}, replay=True, background=False, **keywords) as run:
        say(resumed=run.cursor)
        run.track(model, strict=True)
        run.state.setdefault("hidden", [torch.full([70_000], 10**batch) for batch in own])
        for step in run:
            if not step.reused:
                total = torch.tensor(sum(int(batch[0]) for batch in run.state["hidden"]))
                dist.all_reduce(total)
                step.module.total += total + rank * own_model
                run.artifacts[f"total/{step.name}"] = str(int(total)).encode()
                step.log(ranks=size)
            run.state.update(done=step.index, hidden=[batch * 2 for batch in run.state["hidden"]])
            reach(f"step-{step.index}")
    say(totals=[int(layer.total) for layer in model])
    dist.barrier()
