"""Whatever steps do to a model, a resumed run equals the straight one, or stepkeep has said not.

Set STEPKEEP_SEEDS to try more models than the usual number.
"""

import os
import random
import tempfile
import warnings

import pytest
import stepkeep
import torch
from compressed_tensors.offload import offload_module, update_offload_parameter
from torch import nn
from tracking import attempt, picture, plain

SEEDS = int(os.environ.get("STEPKEEP_SEEDS", "150"))
DTYPES = [torch.float32, torch.bfloat16, torch.float64]


class Box(nn.Module):
    def get_extra_state(self):
        return getattr(self, "_count", 0)

    def set_extra_state(self, state):
        self._count = state


def tensor(draw):
    shape = draw.choice([(), (0,), (5,), (4, 6), (6, 4), (30, 30), (2, 3, 4)])
    generator = torch.Generator().manual_seed(draw.getrandbits(32))
    return torch.randn(shape, generator=generator).to(draw.choice(DTYPES))


def put(module, name, value, draw):
    if hasattr(module, name):
        delattr(module, name)
    if isinstance(value, nn.Parameter):
        module.register_parameter(name, value)
    elif draw.random() < 0.5:
        module.register_parameter(name, nn.Parameter(value, draw.random() < 0.5))
    else:
        module.register_buffer(name, value, persistent=draw.random() < 0.8)


def grow(draw, depth):
    module = draw.choice([nn.Module, Box])()
    for number in range(draw.randint(1, 3)):
        put(module, f"t{number}", tensor(draw), draw)
    for number in range(draw.randint(2, 3) if depth == 0 else draw.randint(0, 2 - depth)):
        module.add_module(f"m{number}", grow(draw, depth + 1))
    return module


def slots(top):
    """In an order that does not depend on when a tensor was registered."""
    return [
        (module, name)
        for module in top.modules()
        for name in sorted([*module._parameters, *module._buffers])
        if getattr(module, name) is not None
    ]


def edit(model, top, draw, kinds):
    if not (candidates := slots(top)):
        return
    module, name = draw.choice(candidates)
    old, other = getattr(module, name), getattr(*draw.choice(slots(model)))
    is_writable = 0 not in old.stride()
    match draw.choice(kinds):
        case "in place" if is_writable:
            old.add_(1)
        case "one element" if is_writable and old.numel():
            old.data[tuple(draw.randrange(n) for n in old.shape)] += 1
        case "data" if is_writable:
            old.data.mul_(1.5)
        case "new data":
            old.data = tensor(draw)
        case "update":
            update_offload_parameter(module, name, old * 1.5 + 1)
        case "replace":
            put(module, name, tensor(draw), draw)
        case "untie":
            put(module, name, old.detach().clone(), draw)
        case "tie":
            put(module, name, other, draw)
        case "view" if other.dim():
            view = draw.choice(
                [other.transpose(0, -1), other[1:], other[None].expand(2, *other.shape)]
            )
            put(module, name, view.detach(), draw)
        case "add":
            put(module, f"n{draw.randrange(3)}", tensor(draw), draw)
        case "remove":
            delattr(module, name)
        case "none":
            setattr(module, name, None)
        case "extra":
            module._count = getattr(module, "_count", 0) + 1
        case "class":
            module.add_module("added", nn.Linear(2, 2))


IN_MEMORY = ["in place", "one element", "data", "new data", "replace", "untie", "tie", "view"]
IN_MEMORY += ["none"]
OFFLOADED = ["update", "update", "replace"]
EITHER = ["add", "remove", "extra"]


@pytest.mark.parametrize("seed", range(SEEDS))
def test_resumed_model_equals_the_straight_one_or_a_warning_came(tmp_path, seed):
    plan = random.Random(seed)
    device = plan.choice([None, None, None, "cpu", "disk"])
    may_be_loud = plan.random() < 0.1
    kinds = [*(OFFLOADED if device else IN_MEMORY), *EITHER, *["class"] * may_be_loud]
    kinds = plan.sample(kinds, plan.randint(2, len(kinds)))

    def build():
        model = grow(draw := random.Random(seed), 0)
        for _ in range(0 if device else draw.randint(0, 3)):
            edit(model, model, draw, ["tie", "view"])
        for module in model.modules() if device else ():
            where = {"offload_dir": tempfile.mkdtemp(dir=tmp_path)} if device == "disk" else {}
            offload_module(module, "cpu", device, **where)
        torch.manual_seed(seed)
        return model

    def work(model, step):
        draw = random.Random(f"{seed} {step.index}")
        for _ in range(draw.randint(0, 4)):
            edit(model, draw.choice([step.module, model]), draw, kinds)

    def see(model):
        if device:
            return plain(dict(model.state_dict())), plain(dict(model.named_buffers()))
        # Writing into every tensor shows which of them share memory.
        with torch.no_grad():
            for module, name in slots(model):
                if 0 not in getattr(module, name).stride():
                    getattr(module, name).add_(1)
        classes, layouts, entries = picture(model)
        tied = {name: (*row[:3], row[5]) for name, row in layouts.items()}
        objects = {}
        for name, row in layouts.items():
            objects.setdefault(row[3], set()).add(name)
        return classes, tied, sorted(map(sorted, objects.values())), dict(entries)

    names = plan.choices([name for name, _ in build().named_modules()], k=6)
    kills = sorted(plan.sample(range(1, 6), plan.randint(1, 3)))
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always", stepkeep.RunWarning)
        straight = see(attempt(tmp_path / "straight", build(), work, names=names, strict=False))
    is_loud = any(issubclass(warning.category, stepkeep.RunWarning) for warning in said)
    assert may_be_loud or not is_loud
    if is_loud:
        with pytest.raises(stepkeep.Mismatch):
            attempt(tmp_path / "straight", build(), work, names=names)
        return
    for kill_in in kills:
        attempt(tmp_path / "killed", build(), work, names=names, kill_in=kill_in)
    for _ in range(2):
        assert see(attempt(tmp_path / "killed", build(), work, names=names)) == straight
