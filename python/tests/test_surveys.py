"""A survey that passes over unchanged subtrees sees all that a whole one sees."""

import pytest
import torch
from stepkeep._modules.survey import Survey
from torch import nn


def build():
    def block():
        leaf = nn.Linear(4, 4)
        leaf.register_buffer("scale", torch.ones(4))
        leaf.bits, leaf.sizes, leaf.table = 16, [1, [2]], torch.zeros(2)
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
    "forward": lambda leaf: setattr(leaf, "forward", print),
    "class": lambda leaf: setattr(leaf, "__class__", nn.Identity),
    "child": lambda leaf: leaf.add_module("after", nn.ReLU()),
}


def noted(survey):
    return [list(part.items()) for part in (survey.modules, survey.marks, survey.fingerprints)]


@pytest.mark.parametrize("edit", EDITS)
def test_only_the_way_to_an_edit_is_visited_and_nothing_is_missed(edit):
    model = build()
    # The first survey learns how large a tensor may be and still be hashed whole.
    before = Survey(model, Survey(model))
    with torch.no_grad():
        EDITS[edit](model[1][1])
    after = Survey(model, before)
    assert after.modules_since(before).keys() - {"1.1.after"} == {"", "1", "1.1"}
    assert noted(after) == noted(Survey(model, Survey(build(), before)))
    assert noted(after) != noted(before)
