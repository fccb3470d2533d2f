"""A scan that passes over unchanged subtrees sees all that a whole one sees."""

import sys

import pytest
import torch
from stepkeep._tracking.detection.scan import Scan
from torch import nn


def build():
    def block():
        leaf = nn.Linear(4, 4)
        leaf.register_buffer("scale", torch.ones(4))
        leaf.bits, leaf.sizes, leaf.table = 16, [1, [2]], torch.zeros(2)
        leaf.config = object()
        leaf.register_forward_pre_hook(id)
        return nn.Sequential(nn.LayerNorm(4), leaf)

    return nn.Sequential(block(), block(), block())


def set_data(tensor, data):
    tensor.data = data


EDITS = {
    "in place": lambda leaf: leaf.weight.add_(1),
    "through data": lambda leaf: leaf.weight.data[1, 2].add_(1),
    "through numpy": lambda leaf: leaf.scale.numpy().fill(2),
    "new data": lambda leaf: set_data(leaf.weight, torch.zeros(4, 4)),
    "other shape": lambda leaf: set_data(leaf.weight, leaf.weight.data.view(2, 8)),
    "transposed": lambda leaf: set_data(leaf.weight, leaf.weight.data.t()),
    "other dtype": lambda leaf: set_data(leaf.scale, leaf.scale.view(torch.int32)),
    "frozen": lambda leaf: leaf.weight.requires_grad_(False),
    "tied": lambda leaf: setattr(leaf, "scale", leaf.bias.data),
    "removed": lambda leaf: setattr(leaf, "bias", None),
    "added": lambda leaf: leaf.register_buffer("zero", torch.zeros(1)),
    "not persistent": lambda leaf: leaf.register_buffer("scale", leaf.scale, persistent=False),
    "number": lambda leaf: setattr(leaf, "bits", 4),
    "new attribute": lambda leaf: setattr(leaf, "method", "gptq"),
    "attribute gone": lambda leaf: delattr(leaf, "bits"),
    "inside a list": lambda leaf: leaf.sizes[1].append(3),
    "tensor attribute": lambda leaf: leaf.table.data.add_(1),
    "object": lambda leaf: setattr(leaf, "bits", object()),
    "hook": lambda leaf: leaf.register_forward_hook(print),
    "hook swapped": lambda leaf: (
        leaf._forward_pre_hooks.clear(),
        leaf.register_forward_pre_hook(id),
    ),
    "object swapped": lambda leaf: (delattr(leaf, "config"), setattr(leaf, "config", object())),
    "forward": lambda leaf: setattr(leaf, "forward", print),
    "class": lambda leaf: setattr(leaf, "__class__", nn.Identity),
    "child": lambda leaf: leaf.add_module("after", nn.ReLU()),
}


def noted(scan):
    return list(scan.modules.items()), list(scan.infos.items()), scan.fingerprints


@pytest.mark.parametrize("edit", EDITS)
def test_only_the_way_to_an_edit_is_visited_and_nothing_is_missed(edit):
    model = build()
    # The first scan learns how large a tensor may be and still be hashed whole.
    before = Scan(model, Scan(model))
    with torch.no_grad():
        EDITS[edit](model[1][1])
    after = Scan(model, before)
    assert after.modules_since(before).keys() - {"1.1.after"} == {"", "1", "1.1"}
    assert noted(after) == noted(Scan(model, Scan(build(), before)))
    assert noted(after) != noted(before)


def test_interrupt_during_the_native_scan_is_raised(monkeypatch):
    def interrupted(cls):
        raise KeyboardInterrupt

    monkeypatch.setattr(
        sys.modules["stepkeep._tracking.detection.incremental"], "_is_usual_module", interrupted
    )
    with pytest.raises(KeyboardInterrupt):
        Scan(build())


@pytest.mark.parametrize("in_python", [False, True])
def test_memory_that_a_tensor_lets_go_during_a_scan_is_not_read(start, in_python):
    """The last module does what a prefetching thread may do at that moment."""
    code = f"""
        import torch
        from stepkeep._tracking.detection.scan import Scan

        model = torch.nn.Sequential(torch.nn.Linear(4096, 4096), torch.nn.Linear(2, 2))

        class Swapping(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, function, types, arguments=(), keywords=None):
                if function is torch.Tensor.{"detach" if in_python else "untyped_storage"}:
                    if arguments[0] is model[1].weight:
                        model[0].weight.data = torch.ones(1)
                return function(*arguments, **keywords or {{}})

        with Swapping():
            Scan(model)
        assert model[0].weight.numel() == 1
    """
    assert start(code).wait() == 0
