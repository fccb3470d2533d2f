"""What the tests of `run.track` share. `picture` sees a model without stepkeep's help."""

import contextlib

import stepkeep
import torch
from torch import nn

NAMES = ["0", "1", "2"]


class Killed(Exception):
    """Leaves a run in the middle of a step, which then commits nothing."""


def blocks(seed=0, width=32):
    torch.manual_seed(seed)
    return nn.Sequential(
        *(nn.Sequential(nn.RMSNorm(width), nn.Linear(width, width)) for _ in NAMES)
    )


def rounded(tensor):
    return (tensor * 16).round() / 16


def attempt(root, model, work, *, kill_in=None, names=NAMES, strict=True, **keywords):
    with contextlib.suppress(Killed), stepkeep.Run(root, names) as run, torch.no_grad():
        run.track(model, strict=strict, **keywords)
        for step in run:
            work(model, step)
            step.skip()
            if step.index == kill_in:
                raise Killed
    return model


def check(folder, work, build=blocks, *, see=None, names=NAMES, **keywords):
    """Kills a job in each of its steps in turn, and resumes it once more when it has finished."""
    see, keywords = see or picture, keywords | {"names": names}
    straight = see(attempt(folder / "straight", build(), work, **keywords))
    for kill_in in range(1, len(names)):
        attempt(folder / "killed", build(), work, kill_in=kill_in, **keywords)
    assert see(attempt(folder / "killed", build(), work, **keywords)) == straight
    assert see(attempt(folder / "killed", build(), work, **keywords)) == straight
    assert straight != see(build()), "the steps change nothing that is compared"


def picture(model):
    named = [
        *model.named_parameters(remove_duplicate=False),
        *model.named_buffers(remove_duplicate=False),
    ]
    objects, memories = {}, {}
    layouts = {
        name: (
            isinstance(tensor, nn.Parameter),
            tensor.requires_grad,
            tensor.stride(),
            objects.setdefault(id(tensor), name),
            memories.setdefault((not tensor.is_meta and tensor.data_ptr()) or name, name),
            plain(tensor),
        )
        for name, tensor in named
    }
    classes = {name: type(m).__name__ for name, m in model.named_modules(remove_duplicate=False)}
    return classes, layouts, [(name, plain(value)) for name, value in model.state_dict().items()]


def plain(value):
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [plain(item) for item in value]
    if not isinstance(value, torch.Tensor):
        return value
    about = type(value).__name__, value.dtype, value.shape
    if value.is_meta:
        return about
    if hasattr(value, "__tensor_flatten__"):
        names, context = value.__tensor_flatten__()
        return about, repr(context), [plain(getattr(value, name)) for name in names]
    if value.is_quantized:
        return about, plain(value.int_repr()), plain(value.dequantize())
    flat = value.detach().as_subclass(torch.Tensor).reshape(-1)
    return about, bytes(flat.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy())


def outputs(model):
    with torch.no_grad():
        return plain(model(torch.linspace(-3, 3, 128).view(4, 32)))


def with_outputs(model):
    return picture(model), outputs(model)
