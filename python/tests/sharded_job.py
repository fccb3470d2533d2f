"""One of two ranks, which resume tracked models that they share: sharded_job.py FOLDER RANK."""

import contextlib
import os
import sys
from pathlib import Path

import stepkeep
import torch
import torch.distributed as dist
from compressed_tensors.offload import offload_module, update_offload_parameter
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from tracking import NAMES, Killed, blocks, outputs, plain, rounded

folder, rank = Path(sys.argv[1]), int(sys.argv[2])
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
mesh = init_device_mesh("cpu", (2,))
torch.set_grad_enabled(False)


def sharded():
    model = blocks()
    model.register_parameter("gain", torch.nn.Parameter(torch.ones(4)))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return model


def round_shards(model, step):
    step.module[1].weight.copy_(rounded(step.module[1].weight))
    model[0][0].weight.to_local().mul_(1.5)
    copy = step.module[1].bias.redistribute(placements=[Replicate()])
    step.module.register_buffer("copy", copy, persistent=False)
    outputs(model)


def offloaded():
    model = blocks()
    for block, device in zip(model, ["disk", "cpu", "disk"], strict=True):
        offload_module(
            block[1], "cpu", device, **{"offload_dir": folder} if device == "disk" else {}
        )
    return model


def round_once(model, step):
    dist.barrier()
    if rank == 0:
        update_offload_parameter(step.module[1], "weight", rounded(step.module[1].weight) * 2)
    dist.barrier()


def attempt(root, model, work, kill_in=None):
    with contextlib.suppress(Killed), stepkeep.Run(root, NAMES, group=dist.group.WORLD) as run:
        run.track(model, strict=True)
        for step in run:
            work(model, step)
            step.skip()
            if step.index == kill_in:
                raise Killed
    dist.barrier()
    return outputs(model), [plain(buffer.to_local()) for buffer in model.buffers()]


for name, build, work in (("fsdp", sharded, round_shards), ("offloaded", offloaded, round_once)):
    straight = attempt(folder / name / "straight", build(), work)
    attempt(folder / name / "killed", build(), work, kill_in=2)
    assert attempt(folder / name / "killed", build(), work) == straight, name
    assert straight[0] != outputs(build()), name
dist.destroy_process_group()
