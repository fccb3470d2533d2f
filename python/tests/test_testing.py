"""`stepkeep.testing.check_resume`."""

import contextlib
import os
import random

import pytest
import stepkeep
import torch
import torchao.quantization
from stepkeep.testing import check_resume


def job(root, forget=None):
    with stepkeep.Run(root, ["a", "b", "c"], interval="step:2", rng=forget != "rng") as run:
        total = 0 if forget == "total" else run.state.get("total", 0)
        for step in run:
            total += 1
            run.state["total"] = total
            noise = os.urandom(8) if forget == "seed" else random.randbytes(8)
            run.artifacts[step.name] = noise


def test_job_that_saves_everything_passes():
    assert check_resume(job) is None


@pytest.mark.parametrize(
    ("forget", "parts"),
    [
        ("rng", ['step 1 "b"', 'artifacts["b"]']),
        ("total", ['step 1 "b"', 'state["total"]']),
        ("seed", ["deterministic"]),
    ],
)
def test_forgotten_state_is_reported_with_its_step(forget, parts):
    with pytest.raises(AssertionError) as failure:
        check_resume(lambda root: job(root, forget))
    assert all(part in str(failure.value) for part in parts), failure.value


def test_jobs_own_exception_passes_through():
    with pytest.raises(ZeroDivisionError):
        check_resume(lambda root: 1 / 0)


@pytest.mark.parametrize("tracked", [False, True])
def test_change_to_the_returned_model_must_have_been_saved(tracked):
    def quantize(root):
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
        with stepkeep.Run(root, ["0", "1"]) as run, torch.no_grad():
            if tracked:
                run.track(model)
            for step in run:
                model[step.index].weight.round_()
                step.skip()
        return model

    unsaved = pytest.raises(AssertionError, match=r'cursor 1 returns another result\["0.weight"\]')
    with contextlib.nullcontext() if tracked else unsaved:
        check_resume(quantize)


class Doubling(torch.nn.Linear):
    pass


class Counting(torch.nn.Linear):
    count = 0

    def get_extra_state(self):
        return self.count


def swap_class(layer):
    layer.__class__ = Doubling


def count(layer):
    layer.count += 1


def quantize(layer):
    torchao.quantization.quantize_(layer, torchao.quantization.Int8WeightOnlyConfig())


def tag(layer):
    layer.bias = type("Tagged", (torch.nn.Parameter,), {})(layer.bias.detach())


@pytest.mark.parametrize(
    ("change", "path"),
    [(swap_class, "<class>"), (count, "<extra state>"), (quantize, "weight"), (tag, "bias")],
)
def test_classes_and_the_whole_state_dict_are_compared(change, path):
    def forgetful(root):
        model = torch.nn.Sequential(Counting(2, 2), Counting(2, 2))
        with stepkeep.Run(root, 2) as run:
            for step in run:
                change(model[step.index])
                step.skip()
        return {"model": model, "bits": 4}

    with pytest.raises(AssertionError, match=rf'cursor 1 returns another .*"model"\]\["0.{path}"'):
        check_resume(forgetful)


@pytest.mark.parametrize("result", [object(), torch.nn.Linear(2, 2, device="meta")])
def test_result_that_cannot_be_read_does_not_pass(result):
    with pytest.raises(AssertionError, match="result cannot be compared"):
        check_resume(lambda root: job(root) or result)
