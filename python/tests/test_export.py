"""`stepkeep export --base`, judged by what transformers loads."""

import json
import shutil
from pathlib import Path

import fixture_jobs
import pytest
import stepkeep
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

TOKENS = torch.tensor([[1, 5, 70, 3]])
LAYERS = ["model.layers.0", "model.layers.1"]
FIXTURES = Path(__file__).parents[2] / "fixtures"
transformers.logging.disable_progress_bar()


def make_base(folder, kind="llama", *, seed=0, dtype=torch.float32, **settings):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    sizes |= {"num_key_value_heads": 2, "num_hidden_layers": 2, "vocab_size": 100}
    torch.manual_seed(seed)
    config = AutoConfig.for_model(kind, **sizes, bos_token_id=1, eos_token_id=2, **settings)
    AutoModelForCausalLM.from_config(config, dtype=dtype).save_pretrained(
        folder, max_shard_size="30KB"
    )
    return folder


def load(folder, **keywords):
    model, info = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **keywords)
    assert not any(info.values())
    return model


def quantize(module):
    for tensor in module.parameters():
        tensor.copy_((tensor * 32).round() / 32)


def run(root, model, steps=LAYERS, then=lambda model: None, identity=None, **track):
    """Rounds each step's module, and calls `then` in the last step."""
    with stepkeep.Run(root, steps, identity, watch=False) as job, torch.no_grad():
        job.track(model, **track)
        for step in job:
            quantize(step.module)
            if step.index == len(steps) - 1:
                then(model)


@pytest.fixture
def base(tmp_path):
    return make_base(tmp_path / "base", tie_word_embeddings=True)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def export(command, root, out):
    return lambda base, *flags, code=0: command(
        "export", root, "--out", out, "--base", base, *flags, code=code
    )


def assert_exported(out, model, base):
    logits = model(TOKENS).logits
    assert torch.equal(load(out)(TOKENS).logits, logits)
    assert not torch.equal(load(base, dtype=model.dtype)(TOKENS).logits, logits)


def merge_shards(base, change=lambda tensors: tensors):
    tensors = {}
    for file in base.glob("model*.safetensors*"):
        tensors |= load_file(file) if file.suffix == ".safetensors" else {}
        file.unlink()
    save_file(change(tensors), base / "model.safetensors")


def test_folder_of_links_gives_the_live_logits_and_its_other_files(root, base, out, export):
    (base / "additional_chat_templates").mkdir()
    for name in "tokenizer.json", "pytorch_model.bin", "additional_chat_templates/a.jinja":
        (base / name).write_text(name)
    links = base.with_name("snapshot")
    shutil.copytree(base, links, copy_function=lambda file, to: Path(to).symlink_to(file))
    run(root, model := load(links))
    report = export(links)
    assert_exported(out, model, base)
    assert (report["tensors_from_run"], report["tensors_from_base"]) == (18, 2)
    assert (report["left_out"], report["caveats"]) == (["pytorch_model.bin"], [])
    assert len(list(out.glob("*.safetensors"))) > 1
    for name in "tokenizer.json", "config.json", "additional_chat_templates/a.jinja":
        assert not (out / name).is_symlink()
        assert (out / name).read_bytes() == (base / name).read_bytes()


@pytest.mark.parametrize(
    ("stored", "loaded"),
    [("bfloat16", "float32"), ("float32", "bfloat16"), ("float32", "float16")],
)
def test_export_loads_in_the_dtype_of_the_run(tmp_path, root, out, export, stored, loaded):
    base = make_base(tmp_path / "base", dtype=getattr(torch, stored))
    run(root, model := load(base, dtype=loaded))
    export(base)
    assert_exported(out, model, base)


@pytest.mark.parametrize("has_head", [False, True])
def test_changes_outside_a_step_and_to_tied_embeddings_are_exported(
    root, base, out, export, has_head
):
    if has_head:
        merge_shards(base, lambda t: t | {"lm_head.weight": t["model.embed_tokens.weight"] + 0})
    model = load(base)
    run(root, model, [*LAYERS, "lm_head", LAYERS[0]], lambda model: model.model.norm.weight.mul_(2))
    export(base)
    assert_exported(out, model, base)


def test_track_changes_is_exported(root, base, out, export):
    model = load(base)
    with stepkeep.Run(root, ["a", "b"], watch=False) as job, torch.no_grad():
        tracker = job.track_changes(model)
        tracker.load()
        for step in job:
            tracker.compare(["model.norm"])
            job.state["done"] = step.index
            quantize(model.model.layers[step.index].mlp)
            model.model.norm.weight.mul_(2)
    assert export(base)["tensors_from_run"] == 7
    assert_exported(out, model, base)


def test_base_without_the_models_prefix_keeps_its_keys(tmp_path, root, out, export):
    base = make_base(tmp_path / "base", "gpt2")
    merge_shards(base, lambda t: {k.removeprefix("transformer."): v for k, v in t.items()})
    run(root, model := load(base), ["transformer.h.0", "transformer.wte"])
    assert export(base)["caveats"] == []
    assert_exported(out, model, base)


def test_part_of_a_model_is_found_in_the_base_also_inside_a_wrapper(root, base, out, export):
    model = load(base)
    run(root, nn.DataParallel(model.model), ["module.layers.1"])
    export(base)
    assert_exported(out, model, base)


def test_embeddings_of_a_part_are_refused_if_the_config_ties_them(root, base, export):
    run(root, load(base).model, ["embed_tokens"])
    (base / "config.json").write_text("{}")
    assert "still tied: embed_tokens.weight" in export(base, code=1)


def test_converted_keys_are_refused_with_a_way_that_works(tmp_path, root, out, export):
    base = make_base(tmp_path / "base", "mixtral", num_local_experts=2)
    run(root, model := load(base))
    said = export(base, code=1)
    assert "model.layers.0.mlp.experts.down_proj" in said and "save_original_format=False" in said
    load(base).save_pretrained(tmp_path / "plain", save_original_format=False)
    export(tmp_path / "plain")
    assert_exported(out, model, base)


def test_renamed_key_is_refused_only_if_a_step_saved_it(tmp_path, root, out, export):
    base = make_base(tmp_path / "base", "gpt_neox")
    run(root, model := load(base), ["gpt_neox.layers.0"])
    assert export(base)["caveats"] == []
    assert_exported(out, model, base)
    shutil.rmtree(root)
    run(root, load(base), ["lm_head"])
    assert "of the loaded model): lm_head.weight" in export(base, "--overwrite", code=1)


class Marked(torch.Tensor):
    pass


def test_one_message_names_all_that_a_folder_cannot_express(root, base, out, export):
    def spoil(model):
        layer = model.model.layers[1]
        mlp, attention = layer.mlp, layer.self_attn
        mlp.act_fn = nn.ReLU()
        mlp.up_proj.weight = nn.Parameter(mlp.up_proj.weight.to(torch.int8), requires_grad=False)
        mlp.gate_proj.weight = nn.Parameter(mlp.gate_proj.weight[:4].clone())
        mlp.down_proj.weight = nn.Parameter(mlp.down_proj.weight.as_subclass(Marked))
        mlp.register_buffer("scale", torch.ones(1))
        attention.scaling = 2.0
        attention.o_proj.weight = None
        layer.register_forward_hook(print)
        model.model.rotary_emb.inv_freq.mul_(2)
        model.lm_head.weight = nn.Parameter(model.lm_head.weight + 1)

    with torch.serialization.safe_globals([Marked]):
        run(root, load(base), then=spoil, rebuild=print)
    said = export(base, code=1)
    for line in [
        "removed modules: model.layers.1.mlp.act_fn (torch.nn.modules.activation.ReLU)",
        "up_proj.weight from F32 [48, 32] to I8 [48, 32]",
        "gate_proj.weight from F32 [48, 32] to F32 [4, 32]",
        "tensor subclasses: model.layers.1.mlp.down_proj.weight",
        "would drop them: model.layers.1.mlp.scale",
        "model.layers.1.self_attn.scaling",
        "at random: model.layers.1.self_attn.o_proj.weight",
        "other objects: model.layers.1.<hooks>",
        "did to them: model.rotary_emb.inv_freq",
        "tie them to again: lm_head.weight",
    ]:
        assert line in said.partition("so nothing was written")[2]
    assert not out.exists()


def test_untied_head_is_refused_although_the_base_has_its_key(root, base, export):
    def untie(model):
        model.lm_head.weight = nn.Parameter(model.lm_head.weight + 1)

    merge_shards(base, lambda t: t | {"lm_head.weight": t["model.embed_tokens.weight"] + 0})
    run(root, load(base), then=untie)
    assert "tie them to again: lm_head.weight" in export(base, code=1)


def test_dtensor_shards_are_refused(root, base, export):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def shard(model):
        linear, mesh = model.model.layers[1].mlp.up_proj, init_device_mesh("cpu", (1,))
        linear.weight = nn.Parameter(distribute_tensor(linear.weight, mesh, [Shard(0)]))

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        run(root, load(base), then=shard, rebuild=print)
    finally:
        torch.distributed.destroy_process_group()
    assert "DTensors: model.layers.1.mlp.up_proj.weight" in export(base, code=1)


def test_base_that_is_another_model_or_unreadable_is_refused(tmp_path, root, base, export):
    run(root, load(base))
    other = make_base(tmp_path / "other", tie_word_embeddings=True)

    def nudge(tensors):
        tensors["model.embed_tokens.weight"][0, 1] += 1
        return tensors

    merge_shards(other, nudge)
    assert export(other, code=1).endswith(": model.embed_tokens.weight has other values\n")
    with open(other / "model.safetensors", "r+b") as file:
        file.truncate(20_000)
    assert "other/model.safetensors" in export(other, code=1)
    (other / "model.safetensors").rename(other / "pytorch_model.bin")
    assert "such as pytorch_model.bin, are not read" in export(other, code=1)
    assert "has no config.json" in export("org/name", code=1)


def test_origin_too_large_to_lie_inline_is_read(tmp_path, root, out, export):
    model, base = nn.Sequential(nn.Linear(2, 2), nn.Module()), tmp_path / "base"
    for number in range(15_000):
        model[1].register_buffer(f"b{number}", torch.tensor([number]))
    plain_base(base, model)
    run(root, model, ["0"])
    assert max(file.stat().st_size for file in (root / "objects").iterdir()) > 256 << 10
    assert export(base)["tensors_from_base"] == 15_000


def test_llm_compressor_root_is_refused_by_its_recipe(root, base, export):
    recipe = [{"QuantizationModifier": {}}, {"SmoothQuantModifier": {}}]
    run(root, load(base), identity={"recipe": recipe, "compressed-tensors": "0.20.1"})
    assert "llm-compressor (QuantizationModifier)" in export(base, code=1)


def test_what_the_root_cannot_tell_is_a_caveat(root, base, export):
    class Doubled(nn.SiLU):
        pass

    model = load(base)
    del model.model.layers[1]
    (layer := model.model.layers[0]).mlp.act_fn = Doubled()
    layer.register_buffer("cache", torch.ones(1), persistent=False)
    layer.input_layernorm.double()
    model.model.norm.double()
    run(root, model, LAYERS[:1])
    caveats = export(base)["caveats"]
    assert "model.norm.weight (F64)" in caveats[1]
    assert [caveat.partition(": ")[2].split()[0] for caveat in caveats] == [
        "model.layers.0.cache",
        "model.layers.0.input_layernorm.weight",
        "model.layers.0.mlp.act_fn",
        "model.layers.1.input_layernorm.weight;",
    ]


def test_untracked_root_is_refused(root, base, export):
    with stepkeep.Run(root, 1) as job:
        for _ in job:
            job.artifacts["module/0"] = {"w": torch.ones(1)}
    assert "made without run.track" in export(base, code=1)


def test_no_old_weights_can_shadow_or_mix_with_an_export(root, base, out, command, export):
    run(root, model := load(base))
    words = "export", root, "--base", base, "--overwrite", "--out", base
    assert "is the base itself" in command(*words, code=1)
    export(base)
    assert "exists" in export(base, code=1)
    (out / "model.safetensors").touch()
    assert "could be loaded in place of" in export(base, "--overwrite", code=1)
    (out / "model.safetensors").unlink()
    export(base, "--overwrite")
    assert_exported(out, model, base)


def test_tie_inside_a_module_of_a_released_root_is_followed(tmp_path, root, out, export):
    shutil.copytree(FIXTURES / "release-0.1.0/tracked", root)
    model = fixture_jobs.build()
    # The root has the one tensor under its first name alone, and cannot check the base's values.
    model[1][1].bias.data.fill_(-1)
    export(plain_base(tmp_path / "base", model, tie_word_embeddings=False), "--partial")
    exported = load_file(out / "model-00001-of-00001.safetensors")
    assert torch.equal(exported["1.1.bias"], fixture_jobs.build()[1][1].bias)


def plain_base(folder, model, **config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file({k: v.clone() for k, v in model.state_dict().items()}, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(("fixture", "steps"), [("release-0.1.0/tracked", 2), ("v1-tracked", 3)])
def test_released_root_is_exported_with_a_caveat(tmp_path, root, out, export, fixture, steps):
    shutil.copytree(FIXTURES / fixture, root)
    base = plain_base(tmp_path / "base", fixture_jobs.build())
    assert f"only {steps} of 4 steps" in export(base, code=1)
    assert "tie them to again: 0.1.weight" in export(base, "--partial", code=1)
    plain_base(base, fixture_jobs.build(), tie_word_embeddings=False)
    assert "the base cannot be checked" in str(export(base, "--partial")["caveats"])
    work, model = fixture_jobs.first_format, fixture_jobs.build()
    fixture_jobs.run(tmp_path / "again", model, work, stop_after=steps - 1)
    exported = load_file(out / "model-00001-of-00001.safetensors")
    torch.testing.assert_close(exported, dict(model.state_dict()), rtol=0, atol=0)


def test_fork_that_has_yet_to_replay_gives_its_finished_steps(tmp_path, base, out, command, export):
    steps = [*LAYERS, "model.norm", "lm_head"]
    run(tmp_path / "parent", load(base), steps)
    command("fork", "parent", "ckpt", "--at", 1)
    report = export(base, "--partial")
    assert (report["cursor"], report["finished"]) == (0, 1)
    run(tmp_path / "again", model := load(base), steps[:1])
    assert_exported(out, model, base)
