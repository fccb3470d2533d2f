"""`run.track` on models that accelerate and compressed-tensors have offloaded."""

import signal
import subprocess
import sys
import tempfile
import weakref
from collections import UserDict
from pathlib import Path

import accelerate
import llama_job
import pytest
import stepkeep
import torch
from accelerate.utils import align_module_device, offload_weight
from compressed_tensors import offload
from compressed_tensors.offload.cache.disk import DiskCache
from stepkeep.testing import check_resume
from torch import nn
from tracking import NAMES, attempt, blocks, check, outputs, picture, plain, rounded, with_outputs

CPU = torch.device("cpu")


@pytest.fixture
def folder(tmp_path):
    return lambda: tempfile.mkdtemp(dir=tmp_path)


def cached(device, folder):
    model = blocks()
    for module in (module for block in model for module in block):
        keywords = {"offload_dir": folder()} if device == "disk" else {}
        offload.offload_module(module, "cpu", device, **keywords)
    return model


def as_cached(model):
    places = [offload.get_offloaded_device(module) for block in model for module in block]
    return places, plain(model.state_dict()), outputs(model)


def round_and_fold(model, step):
    linear, norm = step.module[1], model[(step.index + 1) % 3][0]
    offload.update_offload_parameter(linear, "weight", rounded(linear.weight))
    offload.update_offload_parameter(norm, "weight", norm.weight / 3)


def compress(model, step):
    linear = step.module[1]
    weight = linear.weight
    del linear.weight, linear.bias
    linear.register_parameter("weight", nn.Parameter(weight.half(), False))
    linear.register_parameter("bias", None)
    linear.register_buffer("scale", torch.rand(32))


@pytest.mark.parametrize("device", ["cpu", "disk"])
def test_compressed_tensors(tmp_path, folder, device):
    def build():
        return cached(device, folder)

    check(tmp_path / "values", round_and_fold, build, see=as_cached)
    check(tmp_path / "forms", compress, build, see=lambda model: plain(model.state_dict()))
    with offload.disable_offloading():
        check(tmp_path / "kept", round_and_fold, build, see=as_cached)


def test_step_that_ends_the_offloading(tmp_path, folder):
    def work(model, step):
        offload.module.remove_module_offload(step.module[1], onload_tensors=True)
        step.module[1].weight.mul_(2)

    check(tmp_path, work, lambda: cached("disk", folder), see=as_cached)


def test_offloading_may_differ_between_attempts(tmp_path, folder):
    straight = attempt(tmp_path / "straight", blocks(), round_and_fold)
    attempt(tmp_path / "killed", cached("disk", folder), round_and_fold, kill_in=1)
    attempt(tmp_path / "killed", blocks(), round_and_fold, kill_in=2)
    attempt(tmp_path / "killed", cached("cpu", folder), round_and_fold)
    model = attempt(tmp_path / "killed", accelerate.disk_offload(blocks(), folder(), CPU), None)
    assert outputs(model) == outputs(straight)


def test_one_module_is_onloaded_at_a_time_and_only_to_save_it(root, folder, monkeypatch):
    onload, alive, most = DiskCache.onload, [], []

    def counting(cache, placeholder):
        tensor = onload(cache, placeholder)
        alive.append(weakref.ref(tensor))
        most.append(sum(reference() is not None for reference in alive))
        return tensor

    def work(model, step):
        offload.update_offload_parameter(step.module[1], "bias", torch.ones(32))

    monkeypatch.setattr(DiskCache, "onload", counting)
    attempt(root, cached("disk", folder), work, kill_in=2)
    attempt(root, cached("disk", folder), work)
    assert (len(alive), max(most)) == (9, 3)


def test_another_model_is_noticed_on_disk(root, folder):
    attempt(root, accelerate.disk_offload(blocks(), folder(), CPU), lambda *_: None, kill_in=1)
    with pytest.raises(stepkeep.Mismatch, match=r"2\.1\.weight"):
        attempt(root, accelerate.disk_offload(blocks(seed=1), folder(), CPU), None)


def weights_of(module):
    hook = module._hf_hook
    hook = next((each for each in getattr(hook, "hooks", ()) if each.offload), hook)
    return hook.weights_map.dataset, hook.weights_map.prefix


def set_in_memory(module, name, value):
    weights, prefix = weights_of(module)
    getattr(weights, "state_dict", weights)[prefix + name] = value


def set_on_disk(module, name, value):
    weights, prefix = weights_of(module)
    if not hasattr(weights, "index"):
        return weights[prefix + name].copy_(value)
    offload_weight(value, prefix + name, weights.save_folder)


def read(module, name):
    weights, prefix = weights_of(module)
    return weights[prefix + name]


OFFLOADERS = {
    "cpu_offload": lambda folder: accelerate.cpu_offload(blocks(), CPU),
    "disk_offload": lambda folder: accelerate.disk_offload(blocks(), folder(), CPU),
    "device_map": lambda folder: accelerate.dispatch_model(
        blocks(), dict.fromkeys(NAMES, "disk"), main_device="cpu", offload_dir=folder()
    ),
}


@pytest.mark.parametrize("write", [set_in_memory, set_on_disk])
@pytest.mark.parametrize("offloader", OFFLOADERS)
def test_accelerate(tmp_path, folder, offloader, write):
    def work(model, step):
        linear, norm = step.module[1], model[0][0]
        write(linear, "weight", rounded(read(linear, "weight")))
        write(norm, "weight", read(norm, "weight") / 3)
        outputs(model)

    check(tmp_path, work, lambda: OFFLOADERS[offloader](folder), see=with_outputs)


def test_hook_that_offloads_a_whole_block(tmp_path, folder):
    class Block(nn.Sequential):
        pass

    def build():
        model = nn.Sequential(*(Block(*block) for block in blocks()))
        return accelerate.disk_offload(model, folder(), CPU, preload_module_classes=["Block"])

    def work(model, step):
        set_in_memory(step.module, "1.weight", rounded(read(step.module, "1.weight")))

    check(tmp_path, work, build, see=with_outputs)


def test_step_that_changes_the_dtype_under_a_hook(tmp_path, folder):
    def work(model, step):
        set_in_memory(step.module[1], "weight", read(step.module[1], "weight").half())
        step.module[1].weight = nn.Parameter(step.module[1].weight.half())

    def see(model):
        with align_module_device(model[0][1]):
            return picture(model)

    check(tmp_path, work, lambda: OFFLOADERS["disk_offload"](folder), see=see)


@pytest.mark.parametrize("removes_hook", [False, True])
def test_step_that_leaves_its_tensors_in_the_module(tmp_path, folder, removes_hook):
    def work(model, step):
        linear = step.module[1]
        weight = nn.Parameter(rounded(read(linear, "weight")))
        if removes_hook:
            accelerate.hooks.remove_hook_from_module(linear)
        linear.weight = weight

    check(tmp_path, work, lambda: OFFLOADERS["disk_offload"](folder), see=with_outputs)


def test_resume_leaves_the_offload_folder_as_the_steps_did(root, folder):
    def work(model, step):
        set_in_memory(step.module[1], "weight", torch.ones(32, 32))

    def files():
        return {file.name: file.read_bytes() for file in shared.iterdir()}

    shared = Path(folder())
    attempt(root, accelerate.disk_offload(blocks(), shared, CPU), work, kill_in=2)
    before = files()
    attempt(root, accelerate.disk_offload(blocks(), shared, CPU), work)
    assert files() == before


class Copying(UserDict):
    """An offloader that stepkeep does not know."""

    def __getitem__(self, name):
        return nn.Parameter(self.data[name].clone())


def copying(cls=Copying):
    model = blocks()
    for block in model:
        block[1]._parameters = cls(block[1]._parameters)
    return model


def test_unknown_offloader_works_if_it_takes_values_and_else_is_refused(tmp_path):
    def work(model, step):
        step.module[1]._parameters.data["weight"] = rounded(step.module[1].weight)

    class Deaf(Copying):
        def __setitem__(self, name, value):
            self.data.setdefault(name, value)

    check(tmp_path, work, copying, see=outputs)
    with pytest.raises(stepkeep.Mismatch, match=r"(?s)0\.1\.weight.*does not show them"):
        attempt(tmp_path / "killed", copying(Deaf), work)


def test_check_resume_reads_offloaded_weights(folder):
    def job(root, tracks):
        model = OFFLOADERS["disk_offload"](folder)
        with stepkeep.Run(root, NAMES) as run:
            if tracks:
                run.track(model)
            for step in run:
                set_in_memory(model[step.index][1], "bias", torch.ones(32))
                step.skip()
        return model

    check_resume(lambda root: job(root, True))
    with pytest.raises(AssertionError, match=r'another result\["0\.1\.bias"\]'):
        check_resume(lambda root: job(root, False))


@pytest.mark.parametrize("how", llama_job.LOADERS)
def test_real_model_that_is_killed_saves_the_straight_runs_weights(tmp_path, small_model, how):
    def arguments(name):
        return how, small_model, tmp_path / name

    straight = llama_job.run(*arguments("straight"))
    killed = subprocess.run([sys.executable, llama_job.__file__, *arguments("killed"), "2"])
    assert killed.returncode == -signal.SIGKILL
    assert stepkeep.load(tmp_path / "killed/ckpt").cursor == 2
    assert llama_job.run(*arguments("killed")) == straight
