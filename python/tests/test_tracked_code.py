"""`run.track` and what it cannot store: hooks, objects, set-up code and worker threads."""

import contextlib
import copy
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import stepkeep
import torch
from torch import nn
from torch.nn.utils import prune
from tracking import NAMES, Killed, attempt, blocks, check, outputs, picture, with_outputs


def halve(module, inputs, output):
    return output / 2


def negate(module, inputs, output):
    return -output


def hooked():
    model = blocks()
    for block in model:
        block[1].register_forward_hook(halve)
    return model


def pruned():
    model = blocks()
    for block in model:
        prune.l1_unstructured(block[1], "weight", 0.5)
    return model


def under_accelerate():
    from accelerate import cpu_offload

    return cpu_offload(blocks(), "cpu")


def under_compressed_tensors():
    from compressed_tensors.offload import offload_module

    for module in (model := blocks()).modules():
        offload_module(module, torch.device("cpu"), torch.device("cpu"))
    return model


def remove_hook(step):
    step.module[1]._forward_hooks.clear()


def swap_hook(step):
    remove_hook(step)
    step.module[1].register_forward_hook(negate)


def set_forward(step):
    step.module[1].forward = torch.tanh


@pytest.mark.parametrize(
    ("build", "change"),
    [
        (hooked, remove_hook),
        (hooked, swap_hook),
        (pruned, lambda step: prune.remove(step.module[1], "weight")),
        (under_accelerate, set_forward),
        (under_compressed_tensors, set_forward),
    ],
)
def test_changed_hooks_need_a_rebuild_that_makes_them(tmp_path, build, change):
    def work(model, step):
        change(step)

    with pytest.raises(stepkeep.Invalid, match=r"hooks or the forward of 0\.1"):
        attempt(tmp_path / "refused", build(), work)
    check(tmp_path, work, build, see=lambda m: (outputs(m), list(m.state_dict())), rebuild=change)
    with pytest.raises(stepkeep.Mismatch, match=r"0\.1\.<hooks>"):
        attempt(tmp_path / "killed", build(), work, rebuild=lambda step: None)


def test_hook_on_an_earlier_module_is_noticed(root):
    with pytest.raises(stepkeep.Invalid, match=r"hooks or the forward of 2"):
        attempt(root, blocks(), lambda model, step: model[2].register_forward_hook(halve))


def test_rebuild_that_adds_a_hook_again_or_in_vain_is_loud(tmp_path):
    def rebuild(step):
        step.module.register_forward_hook(halve)

    def work(model, step):
        rebuild(step)

    live = attempt(tmp_path / "twice", blocks(), work, rebuild=rebuild)
    with pytest.raises(stepkeep.Mismatch, match="this run has hook halve, hook halve"):
        attempt(tmp_path / "twice", live, work, rebuild=rebuild)
    attempt(tmp_path / "in vain", blocks(), lambda model, step: None)
    with pytest.raises(stepkeep.Mismatch, match=r"rebuild changed 0\.<hooks>"):
        attempt(tmp_path / "in vain", blocks(), work, rebuild=rebuild)


def test_buffer_that_a_rebuilt_hook_holds_is_filled(tmp_path):
    def rebuild(step):
        step.module.register_buffer("scale", scale := torch.zeros(1))
        step.module.register_forward_hook(lambda module, inputs, output: output * scale)

    def work(model, step):
        rebuild(step)
        step.module.scale.uniform_()

    check(tmp_path, work, see=with_outputs, rebuild=rebuild)


def test_placeholder_that_a_rebuild_uses_for_every_step_is_not_shared(tmp_path):
    placeholder = torch.zeros(1)

    def work(model, step):
        step.module.register_buffer("scale", torch.rand(1))

    check(tmp_path, work, rebuild=lambda step: step.module.register_buffer("scale", placeholder))


def test_hooks_that_transformers_installs_for_its_outputs_do_not_count(tmp_path):
    from transformers import LlamaConfig, LlamaModel

    def build():
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
        return LlamaModel(LlamaConfig(vocab_size=8, num_hidden_layers=3, **sizes))

    def work(model, step):
        hidden = model(torch.arange(8)[None], output_hidden_states=True).hidden_states
        step.module.mlp.up_proj.weight.mul_(hidden[step.index].std())

    check(tmp_path, work, build, names=[f"layers.{n}" for n in NAMES])


class Packed(nn.Linear):
    pass


@pytest.mark.parametrize("kind", [Packed, nn.Linear])
def test_attributes_of_a_rebuilt_module_are_the_steps(tmp_path, kind):
    def work(model, step):
        step.module[1] = kind(32, 32).eval()

    def rebuild(step):
        step.module[1] = kind(1, 1)

    def see(model):
        return picture(model), [(b[1].in_features, b[1].training) for b in model]

    check(tmp_path, work, lambda: blocks().eval(), see=see, rebuild=rebuild)


def configured():
    model = blocks()
    for block in model:
        block[1].config = SimpleNamespace(bits=16, sizes={"group": [1]})
    return model


def test_copy_of_a_module_counts_only_if_its_objects_differ(tmp_path):
    def work(model, step, group=1):
        step.module[1] = copy.deepcopy(step.module[1])
        step.module[1].weight.mul_(2)
        step.module[1].config.sizes["group"] = [group]

    check(tmp_path, work, configured)
    with pytest.raises(stepkeep.Invalid, match=r"set 0\.1\.config"):
        attempt(tmp_path / "other", configured(), lambda model, step: work(model, step, 8))


def test_object_that_a_rebuild_forgets_is_named(root):
    def work(model, step):
        step.module.quantizer = SimpleNamespace()

    attempt(root, blocks(), work, rebuild=print)
    with pytest.raises(stepkeep.Mismatch, match="quantizer: checkpoint has a SimpleNamespace"):
        attempt(root, blocks(), work, rebuild=print)


class Observed(nn.Linear):
    def get_extra_state(self):
        return getattr(self, "range", None) and vars(self.range)

    def set_extra_state(self, state):
        self.range = SimpleNamespace(**state)


def test_module_whose_extra_state_holds_its_object_keeps_its_plain_attributes(tmp_path):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(*(Observed(2, 2) for _ in NAMES))

    def work(model, step):
        step.module.range, step.module.bits = SimpleNamespace(top=step.index), 4

    check(tmp_path, work, build, see=lambda m: (picture(m), [vars(b).get("bits") for b in m]))


class Table(nn.Module):
    """Computes its table at first need, as rotary embeddings do."""

    def __init__(self, is_private):
        super().__init__()
        self.length, self._table, self.tables, self.is_private = 0, None, {}, is_private

    def forward(self, length):
        if length > self.length:
            self.length = length
            if self.is_private:
                self._table = torch.arange(length)
            else:
                self.tables[length] = torch.arange(length)
        return self._table if self.is_private else self.tables[length]


@pytest.mark.parametrize("is_private", [True, False])
def test_flag_does_not_come_back_without_the_cache_that_it_stands_for(tmp_path, is_private):
    def build():
        return blocks().append(Table(is_private))

    def work(model, step):
        step.module[1].bias.add_(model[3](32))

    with pytest.warns(stepkeep.RunWarning, match=r"3\.length"):
        straight = attempt(tmp_path / "straight", build(), work, strict=False)
        attempt(tmp_path / "killed", build(), work, strict=False, kill_in=1)
        resumed = attempt(tmp_path / "killed", build(), work, strict=False)
    assert picture(resumed) == picture(straight)


def with_set_up(root, set_up, work, *, kill_in=None, build=blocks, strict=True):
    model = build()
    with contextlib.suppress(Killed), stepkeep.Run(root, NAMES) as run, torch.no_grad():
        run.track(model, strict=strict)
        set_up(model, run)
        for step in run:
            work(model, step)
            step.module[1].weight.mul_(2)
            if step.index == kill_in:
                raise Killed
    return with_outputs(model), [module.training for module in model.modules()]


def activated():
    return nn.Sequential(*(block.append(nn.ReLU()) for block in blocks())).eval()


def to_gelu(blocks):
    for block in blocks:
        block[2] = nn.GELU()


@pytest.mark.parametrize(
    ("set_up", "work"),
    [
        (lambda model, run: model.train(), lambda model, step: step.module.eval()),
        (lambda model, run: model[2][1].bias.neg_(), lambda model, step: model[2][1].bias.neg_()),
        (lambda m, run: m.requires_grad_(False), lambda m, step: step.module.requires_grad_(True)),
        (lambda model, run: to_gelu(model), print),
        (lambda model, run: model.append(nn.Linear(32, 32, bias=False).apply(ones)), print),
        (lambda model, run: model[0].register_forward_hook(halve), print),
    ],
)
def test_set_up_that_every_attempt_repeats(tmp_path, set_up, work):
    straight = with_set_up(tmp_path / "straight", set_up, work, build=activated)
    with_set_up(tmp_path / "killed", set_up, work, build=activated, kill_in=1)
    assert with_set_up(tmp_path / "killed", set_up, work, build=activated) == straight


def ones(linear):
    linear.weight.fill_(1)


def test_classes_that_only_the_first_set_up_made_are_missed_loudly(root):
    def set_up(model, run):
        to_gelu(() if run.cursor else model)

    with_set_up(root, set_up, print, build=activated, kill_in=1)
    with pytest.raises(stepkeep.Mismatch, match="checkpoint has GELU, this run has ReLU"):
        with_set_up(root, set_up, print, build=activated)


def test_modules_may_be_rebuilt_by_hand_after_track(tmp_path):
    def job(name, rebuilds=True, **keywords):
        def set_up(model, run):
            to_gelu(model[: run.cursor] if rebuilds else ())

        def work(model, step):
            to_gelu([step.module])

        with pytest.warns(stepkeep.RunWarning, match="replaced"):
            return with_set_up(
                tmp_path / name, set_up, work, build=activated, strict=False, **keywords
            )

    job("killed", kill_in=1)
    with pytest.raises(stepkeep.Mismatch, match="GELU"):
        job("killed", rebuilds=False)
    assert job("killed") == job("straight")
    with (
        pytest.raises(stepkeep.Mismatch, match="GELU"),
        pytest.warns(stepkeep.RunWarning, match="before the loop"),
        stepkeep.Run(tmp_path / "killed", NAMES) as run,
    ):
        run.track(activated())


def ahead(root, *, kill_in=None, **keywords):
    """A worker is always one module ahead of the loop."""

    def quantize(block):
        block[1].weight.data.mul_(2)
        block.bits = getattr(block, "bits", 16) // 2

    model, begun = blocks(), set()
    with (
        contextlib.suppress(Killed),
        stepkeep.Run(root, NAMES) as run,
        ThreadPoolExecutor() as pool,
    ):
        run.track(model, **keywords)
        for step in run:
            for block in model[step.index : step.index + 2]:
                if block not in begun:
                    begun.add(block)
                    pool.submit(quantize, block).result()
            step.skip()
            if step.index == kill_in:
                raise Killed
    return picture(model), [getattr(block, "bits", None) for block in model]


@pytest.mark.parametrize("kill_in", [1, 2])
def test_what_workers_did_ahead_is_saved_with_its_own_step(tmp_path, kill_in):
    straight = ahead(tmp_path / "straight", works_ahead=True, strict=True)
    ahead(tmp_path / "said", works_ahead=True, strict=True, kill_in=kill_in)
    assert ahead(tmp_path / "said", works_ahead=True, strict=True) == straight
    with pytest.warns(stepkeep.RunWarning, match=r"[12]\.1\.weight.*works_ahead=True"):
        ahead(tmp_path / "guessed", kill_in=kill_in)
        assert ahead(tmp_path / "guessed") == straight


def test_step_that_changes_a_later_module_beside_a_pool_says_so(tmp_path):
    def work(model, step):
        model[2][0].weight.mul_(pool.submit(int, 2).result())

    with ThreadPoolExecutor() as pool:
        pool.submit(int).result()
        with pytest.raises(stepkeep.Invalid, match="works_ahead=False"):
            attempt(tmp_path / "unsaid", blocks(), work)
        check(tmp_path, work, works_ahead=False)


def test_thread_that_sleeps_is_no_worker(tmp_path):
    """Importing GPTQModel starts such threads."""
    done = threading.Event()
    threading.Thread(target=lambda: done.wait()).start()
    try:
        time.sleep(0.2)
        check(tmp_path, lambda model, step: model[2][0].weight.mul_(2))
    finally:
        done.set()
