"""The jobs that began the tracked roots in `fixtures/`. Their values depend on no generator."""

import contextlib

import stepkeep
import torch
from torch import nn

NAMES = ["0", "1", "2", "3"]


def build():
    model = nn.Sequential(*(nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 3)) for _ in NAMES))
    for number, tensor in enumerate(model.parameters()):
        tensor.data = torch.arange(tensor.numel()).view_as(tensor) / 4 + number
    model[0][1].weight = model[3][1].weight
    model[1][1].bias = model[1][0].bias
    return model


def first_format(model, step):
    """Unties, transposes, and changes a dtype, for which the first release needed help."""
    linear = step.module[1]
    linear.weight = nn.Parameter((linear.weight + 1).T.contiguous().T)
    step.module[0].running_mean.add_(step.index + 1)
    if step.index == 2:
        step.module.half()


class Stateful(nn.Linear):
    _state = None

    def get_extra_state(self):
        return self._state

    def set_extra_state(self, state):
        self._state = state


def replace(step):
    step.module[1] = Stateful(3, 3, bias=False)


def second_format(model, step):
    weight = step.module[1].weight
    replace(step)
    linear = step.module[1]
    linear.weight = nn.Parameter(weight.to(torch.int8).T, requires_grad=False)
    linear.register_buffer("row", linear.weight[1].expand(2, 3), persistent=False)
    linear._state = {"range": (0.5, -2), "seen": torch.arange(6).view(2, 3).T, 1: b"\xff"}
    linear.bits = 8
    model[3][0].weight.mul_(2)
    model[3][0].bias.requires_grad_(False)


def run(root, model, work, *, stop_after=None, **track):
    keywords = {"rng": False, "watch": False}
    with contextlib.suppress(stepkeep.Stopped), stepkeep.Run(root, NAMES, **keywords) as run:
        run.track(model, **track)
        for step in run:
            with torch.no_grad():
                work(model, step)
            if step.index == stop_after:
                run.request_stop()
    return model
