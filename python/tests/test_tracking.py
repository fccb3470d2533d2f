"""`run.track`: what a step may do to a model, and what a resume refuses."""

import copy
import json

import pytest
import stepkeep
import torch
from stepkeep._tracking.detection import fingerprints
from torch import nn
from tracking import NAMES, attempt, blocks, check, outputs, picture, rounded, with_outputs


def model(width=4):
    torch.manual_seed(0)
    block = torch.nn.Sequential(torch.nn.Linear(4, width), torch.nn.BatchNorm1d(width))
    block.register_buffer("unlisted", torch.zeros(2), persistent=False)
    return torch.nn.Sequential(block, copy.deepcopy(block), torch.nn.Linear(600, 600))


def tensors_of(model):
    return {name: t.clone() for name, t in (*model.named_parameters(), *model.named_buffers())}


def train(root, model, stop_at=None, steps=("0", "2", "1", "0.0")):
    with stepkeep.Run(root, steps) as run, torch.no_grad():
        run.track(model)
        for step in run:
            for tensor in (*step.module.parameters(), *step.module.buffers()):
                tensor.add_(torch.randint(1, 9, tensor.shape))
            if step.index == stop_at:
                run.request_stop()
    return tensors_of(model)


@pytest.mark.parametrize("stop_at", range(4))
def test_tracked_model_resumes_to_the_same_parameters_and_buffers(tmp_path, stop_at):
    straight = train(tmp_path / "straight", model())
    with pytest.raises(stepkeep.Stopped):
        train(tmp_path / "stopped", model(), stop_at)
    resumed = train(tmp_path / "stopped", model())
    assert all(torch.equal(resumed[name], tensor) for name, tensor in straight.items())


def test_model_that_does_not_match_is_refused_before_it_changes(root):
    train(root, model())
    other = model()
    other[1] = model(width=5)[1]
    other[2].half()
    before = tensors_of(other)
    with pytest.raises(stepkeep.Mismatch) as error:
        train(root, other)
    assert error.value.differences["1.0.weight"] == ("F32 [4, 4]", "F32 [5, 4]")
    assert error.value.differences["2.bias"] == ("F32 [600]", "F16 [600]")
    assert all(torch.equal(before[name], tensor) for name, tensor in tensors_of(other).items())
    with pytest.raises(stepkeep.Mismatch, match="a meta tensor"):
        train(root, model().to("meta"))


def test_tracking_must_be_the_same_in_every_attempt(tmp_path):
    def untracked(root):
        with stepkeep.Run(root, ["0"]) as run:
            for step in run:
                step.skip()

    train(tmp_path / "tracked", model(), steps=["0"])
    with pytest.raises(stepkeep.Mismatch, match="has not called it"):
        untracked(tmp_path / "tracked")
    untracked(tmp_path / "untracked")
    with pytest.raises(stepkeep.Mismatch, match=r"without run\.track"):
        train(tmp_path / "untracked", model(), steps=["0"])


def test_step_that_names_no_module_is_refused_before_any_runs(root):
    with pytest.raises(stepkeep.Invalid, match="'9' names no submodule"):
        train(root, model(), steps=["0", "9"])
    assert not any(root.glob("objects/*"))


def test_weight_that_its_step_untied_or_transposed_comes_back_so(tmp_path):
    def quantize(root, stop=False):
        torch.manual_seed(0)
        tied = torch.nn.Sequential(*(torch.nn.Linear(3, 3, bias=False) for _ in range(4)))
        tied[1].weight = tied[0].weight
        with stepkeep.Run(root, ["1", "2", "3"]) as run:
            run.track(tied)
            for step in run:
                weight = step.module.weight.detach()
                step.module.weight = torch.nn.Parameter(weight.T.contiguous().T + 1)
                if stop:
                    run.request_stop()
        return [(layer.weight.tolist(), layer.weight.stride()) for layer in tied]

    for _ in range(3):
        with pytest.raises(stepkeep.Stopped):
            quantize(tmp_path / "stopped", stop=True)
    assert quantize(tmp_path / "stopped") == quantize(tmp_path / "straight")


def double(model, step):
    step.module[1].weight.mul_(2)


def format_of(root):
    return json.loads((root / "CURRENT").read_text())["stepkeep"]["version"]


def test_steps_that_only_write_into_their_module_keep_the_first_format(root, command):
    attempt(root, blocks(), double)
    assert format_of(root) == 1
    assert len(command("show", root)["artifacts"]) == 3
    assert sorted(stepkeep.load(root).artifacts["module/1"].tensors()) == [
        "0.weight",
        "1.bias",
        "1.weight",
    ]


def narrow(model, step):
    old = step.module[1]
    step.module[1] = nn.Linear(32, 8 + step.index, bias=False)
    step.module[1].weight.copy_(old.weight[: 8 + step.index])


def to_int8(model, step):
    linear = step.module[1]
    linear.register_buffer("scale", linear.weight.abs().max() / 127)
    linear.weight = nn.Parameter((linear.weight / linear.scale).to(torch.int8), False)


def pack(model, step):
    linear = step.module[1]
    packed = linear.weight.to(torch.float8_e4m3fn)
    del linear.weight
    linear.register_buffer("packed", packed.T)
    linear.register_buffer("cache", torch.ones(2), persistent=False)
    linear.bias = None


def parameter_to_buffer(model, step):
    weight = step.module[1].weight.detach()
    del step.module[1].weight
    step.module[1].register_buffer("weight", weight + 1)


def register_again(model, step):
    weight = step.module[1].weight
    del step.module[1].weight
    step.module[1].weight = nn.Parameter(weight * 2)


def expand(model, step):
    step.module.register_buffer("ids", torch.randn(5).expand(3, -1))


def tie_to_the_first(model, step):
    step.module[1].weight = model[0][1].weight
    step.module[1].weight.add_(1)


def fuse(model, step):
    fused = torch.randn(33, 32)
    step.module[1].weight.data, step.module[1].bias.data = fused[:32], fused[32]
    model[0].register_buffer(f"transposed{step.index}", fused.T)


STEPS = [
    lambda model, step: step.module.half(),
    lambda model, step: model[step.index - 1].requires_grad_(False),
    lambda model, step: model[step.index - 1].to("meta") if step.index else None,
    lambda model, step: model.register_buffer(f"note{step.index}", torch.randn(3)),
    lambda model, step: model[2][0].weight.data.mul_(3),
    *(narrow, to_int8, pack, parameter_to_buffer, register_again, expand, tie_to_the_first, fuse),
]


@pytest.mark.parametrize("work", STEPS)
def test_resume_follows_what_a_step_did(tmp_path, work):
    check(tmp_path, work)
    assert format_of(tmp_path / "killed") == 2
    assert list(stepkeep.load(tmp_path / "killed").artifacts) == [f"module/{n}" for n in NAMES]


def test_views_that_a_step_made_share_their_memory_again(root):
    attempt(root, blocks(), fuse)
    model = attempt(root, blocks(), fuse)
    model[0].transposed2.zero_()
    assert not model[2][1].weight.any() and not model[2][1].bias.any()
    assert model[1][1].weight.any()


def test_view_that_a_step_replaced_no_longer_writes_into_its_base(tmp_path):
    def build():
        model = blocks()
        model.register_buffer("base", torch.randn(3, 32, 32))
        for block, weight in zip(model, model.base, strict=True):
            block[1].weight.data = weight
        return model

    def work(model, step):
        step.module[1].weight.data = step.module[1].weight * 2

    check(tmp_path, work, build)


def test_expanded_buffer_and_tie_of_the_original_stay_as_they_are(tmp_path):
    def build():
        model = blocks()
        model[2][1].weight = model[0][1].weight
        for block in model:
            block.register_buffer("ids", torch.arange(4).expand(3, -1))
        return model

    check(tmp_path, double, build)


def test_module_that_two_steps_name_gets_the_later_form(tmp_path):
    def work(model, step):
        (to_int8 if step.index < 2 else pack)(model, step)
        model[2][0].weight.mul_(2)

    check(tmp_path, work, names=["0", "1", "0", "1"])


def test_copy_that_a_later_step_outdates_is_dropped(root, command):
    attempt(root, blocks(), lambda model, step: model[2][1].weight.mul_(2), names=["0", "1"])
    names = [artifact["name"] for artifact in command("show", root)["artifacts"]]
    assert "__stepkeep__/1" in names and "__stepkeep__/0" not in names


def test_parameters_stay_the_objects_that_the_caller_holds(root):
    def work(model, step):
        step.module.half()

    attempt(root, blocks(), work)
    held = list((model := blocks()).parameters())
    attempt(root, model, work)
    assert all(
        a is b and a.dtype == torch.half for a, b in zip(held, model.parameters(), strict=True)
    )


def test_parameter_containers_grow(tmp_path):
    def build():
        model = blocks()
        model.scales, model.named = nn.ParameterList(), nn.ParameterDict()
        return model

    def work(model, step):
        model.scales.append(nn.Parameter(torch.randn(2)))
        model.named[f"n{step.name}"] = nn.Parameter(torch.randn(2))

    check(tmp_path, work, build, see=lambda m: (picture(m), len(m.scales), list(m.named)))


def test_meta_modules_that_steps_materialise(tmp_path):
    def work(model, step):
        for tensor in step.module.to_empty(device="cpu").parameters():
            tensor.normal_()

    check(tmp_path, work, lambda: blocks().to("meta"))


def test_model_that_was_loaded_in_inference_mode(tmp_path):
    with torch.inference_mode():
        check(tmp_path, lambda model, step: (to_int8(model, step), model[0][0].weight.mul_(2)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_scripted_modules(tmp_path):
    def work(model, step):
        for tensor in step.module.parameters():
            tensor.mul_(2)

    check(tmp_path, work, lambda: nn.Sequential(*map(torch.jit.script, blocks())), see=outputs)


@pytest.mark.parametrize(
    "edit",
    [
        lambda weight: weight.data.mul_(2),
        lambda weight: weight.data[:, ::8].mul_(2),
        lambda weight: weight.data[2000:2100].zero_(),
        lambda weight: weight[5, 7].add_(1),
        lambda weight: setattr(weight, "data", weight.index_fill(1, torch.tensor(1), 9.0)),
    ],
)
@pytest.mark.parametrize("transposed", [False, True])
def test_change_to_a_large_tensor_elsewhere_is_found(tmp_path, monkeypatch, edit, transposed):
    monkeypatch.setattr("stepkeep._tracking.detection.fingerprints.WHOLE_BYTES", 1 << 16)

    def build():
        model, weight = blocks(), torch.randn(4096, 64)
        model.head = nn.Parameter(weight.T.contiguous().T if transposed else weight)
        return model

    check(tmp_path, lambda model, step: edit(model.head), build)


@pytest.mark.parametrize("shape", [(4096, 4096), (1024, 4096), (576, 1536), (2048, 512)])
def test_samples_fall_into_every_band_of_columns(shape):
    weight = torch.ones(shape, dtype=torch.int8)
    before, width = fingerprints.of_value(weight), shape[1] // 16
    for first in range(0, shape[1], width):
        weight[:, first : first + width] = 0
        assert fingerprints.of_value(weight)[1] != before[1]
        weight.fill_(1)
    weight.random_()
    assert fingerprints.of_value(weight) == fingerprints.of_value(weight.T.contiguous().T)


def test_tensors_that_no_step_changed_are_not_stored(root, command, monkeypatch):
    monkeypatch.setattr("stepkeep._tracking.detection.fingerprints.WHOLE_BYTES", 1 << 16)
    model = blocks()
    model.head = nn.Parameter(torch.randn(4096, 64))
    model.register_buffer("sparse", torch.eye(3).to_sparse())
    attempt(root, model, lambda model, step: (model.requires_grad_(False), to_int8(model, step)))
    assert sum(artifact["bytes"] for artifact in command("show", root)["artifacts"]) < 10_000


class Clipped(nn.Linear):
    def forward(self, x):
        limit = getattr(self, "limit", 9.0)
        return super().forward(x * getattr(self, "smooth", 1)).clamp(-limit, limit)


def clipped():
    torch.manual_seed(0)
    return nn.Sequential(*(Clipped(32, 32) for _ in NAMES))


def test_simple_attributes_and_unregistered_tensors_come_back(tmp_path):
    def work(model, step):
        step.module.limit, model[0].smooth = 0.3, torch.rand(32)
        step.module.group_shape = (1, 8)

    check(tmp_path, work, clipped, see=lambda m: (outputs(m), getattr(m[0], "group_shape", None)))


@pytest.mark.parametrize(
    ("work", "message"),
    [
        (lambda model, step: setattr(step.module, "quantizer", object()), r"set 0\.quantizer"),
        (lambda model, step: step.module.register_forward_hook(print), "changed the hooks"),
        (lambda model, step: setattr(step.module, "forward", abs), "or the forward of 0"),
        (lambda model, step: step.module.to("meta"), "left no data in 0.0.weight"),
        (lambda model, step: model.register_buffer("s", torch.eye(2).to_sparse()), "not saved"),
    ],
)
def test_what_cannot_come_back_is_said_at_the_first_boundary(tmp_path, work, message):
    with pytest.warns(stepkeep.RunWarning, match=message):
        attempt(tmp_path / "lax", blocks(), work, strict=False, kill_in=1)
    with pytest.raises(stepkeep.Invalid, match=message):
        attempt(tmp_path / "strict", blocks(), work)
    with pytest.raises(stepkeep.NotFound):
        stepkeep.load(tmp_path / "strict")


class Coarse(nn.Linear):
    def forward(self, x):
        return super().forward(rounded(x))


def swap(block):
    block[1] = Coarse(32, 32, bias=False)
    block.append(nn.Tanh())


def swap_and_fill(model, step):
    weight = step.module[1].weight
    swap(step.module)
    step.module[1].weight.copy_(weight * 2)


def test_rebuild_is_called_for_each_finished_step_before_its_tensors_load(tmp_path):
    calls = []

    def rebuild(step):
        calls.append(step.name)
        swap(step.module)

    check(tmp_path, swap_and_fill, see=with_outputs, rebuild=rebuild)
    assert calls == ["0", "0", "1", *NAMES]


def test_rebuild_may_replace_the_steps_own_module_and_give_it_placeholders(tmp_path):
    def replace(model, name):
        model[int(name)] = Coarse(1, 1, device="meta")

    def work(model, step):
        model[step.index] = Coarse(32, 32, bias=False)

    models = []

    def build():
        models.append(blocks())
        return models[-1]

    check(tmp_path, work, build, rebuild=lambda step: replace(models[-1], step.name))


def test_replaced_module_without_rebuild_warns_at_once_and_is_refused_on_resume(root):
    with pytest.warns(stepkeep.RunWarning, match=r"step '0' replaced 0\.1 .*Coarse.*rebuild=fn"):
        straight = attempt(root, blocks(), swap_and_fill, strict=False)
    model = blocks()
    with pytest.raises(stepkeep.Mismatch, match="rebuild=fn") as error:
        attempt(root, model, swap_and_fill, strict=False)
    saved, found = error.value.differences["1.1"]
    assert (saved, found) == ("test_tracking.Coarse", "torch.nn.modules.linear.Linear")
    assert picture(model) == picture(blocks())
    with pytest.raises(stepkeep.Mismatch, match="must leave the same classes"):
        attempt(root, blocks(), swap_and_fill, rebuild=lambda step: step.module.append(nn.Tanh()))
    for block in model:
        swap(block)
    assert with_outputs(attempt(root, model, swap_and_fill)) == with_outputs(straight)


def test_rebuild_that_changes_more_than_its_step_did_is_loud(root):
    attempt(root, blocks(), double, kill_in=1)
    model = blocks()
    with pytest.raises(stepkeep.Mismatch, match=r"rebuild changed 2\.1\.bias"):
        attempt(root, model, double, rebuild=lambda step: model[2][1].bias.zero_())


def test_class_that_moved_to_another_file_only_warns(root, monkeypatch):
    attempt(root, blocks(), swap_and_fill, rebuild=lambda step: swap(step.module))
    monkeypatch.setattr(Coarse, "__module__", "elsewhere")
    stepkeep._tracking.model.tree.traits.cache_clear()
    with pytest.warns(stepkeep.RunWarning, match=r"0\.1.*another Python module"):
        attempt(root, blocks(), swap_and_fill, rebuild=lambda s: swap(s.module), strict=False)
    stepkeep._tracking.model.tree.traits.cache_clear()


@pytest.mark.parametrize("kill_in", [1, None])
def test_another_model_is_named_and_with_strict_left_unchanged(root, kill_in):
    attempt(root, blocks(), double, kill_in=kill_in)
    other = blocks(seed=1)
    with pytest.raises(stepkeep.Mismatch, match="not the model that the run began with") as error:
        attempt(root, other, double)
    assert "0.1.bias" in error.value.differences
    assert picture(other) == picture(blocks(seed=1))
    with pytest.warns(stepkeep.RunWarning, match=r"differs in 0\.1\.bias"):
        attempt(root, other, double, strict=False)


def test_live_model_resumes_only_if_no_step_was_half_done(tmp_path):
    model = attempt(tmp_path / "killed", blocks(), double, kill_in=1)
    with pytest.raises(stepkeep.Mismatch) as error:
        attempt(tmp_path / "killed", model, double)
    assert list(error.value.differences) == ["1.1.weight"]

    def fail_early(model, step):
        double(model, step) if step.index == 0 else None

    model = attempt(tmp_path / "between", blocks(), fail_early, kill_in=1)
    straight = attempt(tmp_path / "straight", blocks(), double)
    assert picture(attempt(tmp_path / "between", model, double)) == picture(straight)


def test_live_model_whose_first_step_failed_is_noticed(root):
    model = attempt(root, blocks(), double, kill_in=0)
    with pytest.raises(stepkeep.Mismatch, match=r"differs in 0\.1\.weight"):
        attempt(root, model, double)
    attempt(root, blocks(), double)


@pytest.mark.parametrize("only_at_first", [False, True])
def test_set_up_between_track_and_the_loop_counts_once(tmp_path, only_at_first):
    def job(root, stop):
        model = blocks()
        with stepkeep.Run(root, ["0", "1"]) as run, torch.no_grad():
            run.track(model, strict=True)
            if run.cursor == 0 or not only_at_first:
                model[2][1].weight.mul_(3)
            for step in run:
                double(model, step)
                if stop:
                    run.request_stop()
        return picture(model)

    with pytest.raises(stepkeep.Stopped):
        job(tmp_path / "stopped", True)
    assert job(tmp_path / "stopped", False) == job(tmp_path / "straight", False)


def test_finished_module_that_changes_before_the_loop_is_put_back_with_a_warning(root):
    straight, model = attempt(root, blocks(), double), blocks()
    with stepkeep.Run(root, NAMES) as run, torch.no_grad():
        run.track(model)
        model[0][1].bias.add_(1)
        with pytest.warns(stepkeep.RunWarning, match=r"0\.1\.bias changed between run\.track"):
            run.start()
    assert picture(model) == picture(straight)


@pytest.fixture
def lone_rank():
    dist = torch.distributed
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def compiled_blocks(model):
    return nn.Sequential(*(torch.compile(block, backend="eager") for block in model))


@pytest.mark.parametrize("changes_form", [False, True])
@pytest.mark.parametrize(
    "wrap", [torch.compile, compiled_blocks, nn.parallel.DistributedDataParallel]
)
def test_wrappers_may_come_and_go(tmp_path, lone_rank, wrap, changes_form):
    def work(model, step):
        for tensor in step.module.parameters():
            tensor.mul_(2)
        if changes_form:
            step.module.half()

    straight = picture(attempt(tmp_path / "straight", blocks(), work))
    for order in ([wrap, None, wrap], [None, wrap, None]):
        root = tmp_path / str(order[0] is None)
        for kill_in, wrapper in enumerate(order, 1):
            model = blocks()
            attempt(root, wrapper(model) if wrapper else model, work, kill_in=kill_in)
        assert picture(model) == straight


def test_zero3_placeholders_are_refused_by_track(root):
    model = blocks()
    weight = model[1][1].weight
    weight.data, weight.ds_id, weight.ds_shape = torch.empty(0), 7, weight.shape
    with stepkeep.Run(root, NAMES) as run:
        with pytest.raises(stepkeep.Invalid, match=r"1\.1\.weight .*ZeRO-3.*GatheredParameters"):
            run.track(model)
        for step in run:
            step.skip()


def test_state_that_cannot_be_saved_fails_at_the_first_boundary(root):
    with (
        pytest.raises(stepkeep.Invalid, match=r'state\["f"\]'),
        stepkeep.Run(root, 100, interval="step:50") as run,
    ):
        for step in run:  # noqa: B007
            run.state["f"] = print
    assert step.index == 0
