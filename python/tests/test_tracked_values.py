"""`run.track` and what modules hold beyond plain tensors: extra state, subclasses, shards."""

import dataclasses
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import stepkeep
import torch
import torchao.quantization as ao
from torch import nn
from tracking import NAMES, attempt, blocks, check, outputs, picture, with_outputs


class Observed(nn.Linear):
    peak = None

    def get_extra_state(self):
        return self.peak

    def set_extra_state(self, state):
        self.peak = state


def observed(cls=Observed):
    torch.manual_seed(0)
    return nn.Sequential(*(cls(32, 32) for _ in NAMES))


def test_extra_state_here_and_elsewhere(tmp_path):
    def work(model, step):
        step.module.peak = {"max": torch.rand(3, 2).T, "n": (1, 2.5, b"x"), "np": np.float32(2)}
        model[0].peak["later"] = step.index

    check(tmp_path, work, observed)


def test_entries_that_hooks_add_to_a_state_dict(tmp_path):
    def build():
        model = blocks()
        for block in model:
            block._table = [0]
            block.register_state_dict_post_hook(
                lambda module, entries, prefix, _: entries.update({f"{prefix}t": module._table})
            )
            block.register_load_state_dict_pre_hook(
                lambda module, entries, prefix, *_: setattr(module, "_table", entries[f"{prefix}t"])
            )
        return model

    check(tmp_path, lambda model, step: step.module._table.append(step.index), build)


def test_extra_state_that_cannot_be_saved_is_named_by_track(root):
    model = observed()
    model[2].peak = print
    with pytest.raises(stepkeep.Invalid, match=r"2\.<extra state> is not saved"):
        attempt(root, model, lambda model, step: pytest.fail("a step ran"))


def test_extra_state_that_does_not_load_is_loud(root):
    class Deaf(Observed):
        def set_extra_state(self, state):
            pass

    def work(model, step):
        step.module._peak = 1

    Deaf.peak = property(lambda self: getattr(self, "_peak", None))
    attempt(root, observed(Deaf), work)
    with pytest.raises(stepkeep.Mismatch, match="was loaded, but the module does not show it"):
        attempt(root, observed(Deaf), work)


@pytest.mark.filterwarnings("ignore:torch.*deprecated")
@pytest.mark.parametrize("config", ["default_dynamic_qconfig", "per_channel_dynamic_qconfig"])
def test_packed_parameters(tmp_path, config):
    quantized = torch.ao.nn.quantized.dynamic.Linear

    def work(model, step):
        step.module[1].qconfig = getattr(torch.ao.quantization, config)
        step.module[1] = quantized.from_float(step.module[1])

    def rebuild(step):
        step.module[1] = quantized(32, 32)

    check(tmp_path, work, see=with_outputs, rebuild=rebuild)


@pytest.mark.parametrize(
    "config",
    [
        ao.Int8WeightOnlyConfig(),
        ao.Int8DynamicActivationInt8WeightConfig(),
        ao.IntxWeightOnlyConfig(weight_dtype=torch.int4, granularity=ao.PerGroup(16)),
        ao.Int8DynamicActivationIntxWeightConfig(),
        ao.Float8WeightOnlyConfig(),
    ],
    ids=lambda config: type(config).__name__,
)
def test_torchao(tmp_path, config):
    def work(model, step):
        step.module[1].weight.mul_(1.5)
        ao.quantize_(step.module, config)

    check(tmp_path, work, see=with_outputs)


def test_change_inside_a_subclass_elsewhere(tmp_path):
    def build():
        ao.quantize_(model := blocks(), ao.Int8WeightOnlyConfig())
        return model

    check(tmp_path, lambda model, step: model[0][1].weight.scale.data.mul_(2), build)


class Tagged(nn.Parameter):
    pass


def tag(model, step):
    step.module[1].weight = Tagged(step.module[1].weight * 2, requires_grad=False)
    step.module[1].weight.bits = 4


def with_bits(model):
    return picture(model), [getattr(block[1].weight, "bits", None) for block in model]


def test_subclass_comes_back_only_from_the_safe_list(tmp_path):
    with pytest.raises(stepkeep.Invalid, match=r"0\.1\.weight is a .*Tagged.*add_safe_globals"):
        attempt(tmp_path / "refused", blocks(), tag)
    with torch.serialization.safe_globals([Tagged]):
        check(tmp_path, tag, see=with_bits)
    model = blocks()
    with pytest.raises(stepkeep.Mismatch, match="Tagged, which torch's safe list lacks"):
        attempt(tmp_path / "killed", model, tag)
    assert picture(model) == picture(blocks())


def test_subclass_that_the_model_begins_with_is_named_by_track(root):
    model = blocks()
    model[2][1].weight = Tagged(model[2][1].weight.detach())
    with pytest.raises(stepkeep.Invalid, match=r"2\.1\.weight is a .*Tagged"):
        attempt(root, model, lambda model, step: pytest.fail("a step ran"))


def test_registered_subclass_and_registered_extra_state(tmp_path):
    class Halved(torch.Tensor):
        pass

    @dataclasses.dataclass
    class Peak:
        value: float

    stepkeep.register(Peak, "tracked.Peak")
    stepkeep.register(
        Halved, "Halved", lambda t: t.as_subclass(torch.Tensor), lambda t: t.as_subclass(Halved)
    )

    def work(model, step):
        step.module.register_buffer("extra", torch.rand(3).as_subclass(Halved))
        step.module.peak = Peak(step.index / 3)

    check(tmp_path, work, observed, see=lambda model: (picture(model), outputs(model)))


def test_each_rank_saves_its_own_shards_and_shared_offloads(tmp_path):
    job = Path(__file__).with_name("sharded_job.py")
    ranks = [
        subprocess.Popen([sys.executable, job, tmp_path, str(rank)], stderr=subprocess.PIPE)
        for rank in range(2)
    ]
    try:
        for rank in ranks:
            errors = rank.communicate(timeout=600)[1].decode()
            assert rank.returncode == 0, errors
    finally:
        for rank in ranks:
            rank.kill()
    shards = [
        stepkeep.load(tmp_path / f"fsdp/killed/rank-{rank}").artifacts["module/0"].tensors()
        for rank in range(2)
    ]
    assert shards[0]["1.weight"].shape == (16, 32)
    assert not torch.equal(shards[0]["1.weight"], shards[1]["1.weight"])
