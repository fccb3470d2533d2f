"""The real auto-round on stepkeep, against stock auto-round run straight."""

import functools
import json
import logging
import os
import re
import shutil
import signal
import subprocess
import sys
import warnings
from pathlib import PurePath

import autoround_job as job
import pytest
import safetensors.torch
import stepkeep
import torch
import transformers
from auto_round.algorithms.composer import AlgorithmComposer
from auto_round.compressors.diffusion_mixin import DiffusionMixin
from auto_round.compressors.orchestrator import CompressionOrchestrator
from plugin_jobs import KILLED, Attempts, differing_tensors, run_top_in_a_layer, texts, tiny_model
from real_model import MODEL
from stepkeep.autoround import _codes, _tuned

attempts = Attempts("autoround_job")


def with_real_tokenizer(folder):
    """GGUF takes only the tokenizers that it knows."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tiny_model(folder, vocab_size=len(tokenizer), tie_word_embeddings=True, **MODELS["wide"])
    tokenizer.save_pretrained(folder)
    return folder


def with_vision(folder):
    text = transformers.AutoConfig.from_pretrained(tiny_model(folder, "gemma3_text"))
    sizes = {"hidden_size": 32, "intermediate_size": 32, "image_size": 28, "patch_size": 14}
    vision = {"num_hidden_layers": 1, "num_attention_heads": 2, **sizes}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    transformers.Gemma3ForConditionalGeneration(config).bfloat16().save_pretrained(folder)
    images = {"boi_token": "w0", "eoi_token": "w1", "image_token": "w2"}
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=images)
    transformers.Gemma3Processor(transformers.Gemma3ImageProcessorPil(), tokenizer).save_pretrained(
        folder
    )
    return folder


def in_fp8(folder):
    """As DeepSeek's models are published."""
    tensors = safetensors.torch.load_file(file := tiny_model(folder) / "model.safetensors")
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        tensors[name] = (tensors[name] * 1024).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = torch.full([1, 1], 1 / 1024)
    safetensors.torch.save_file(tensors, file, {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


MAKERS = {"bpe": with_real_tokenizer, "vision": with_vision, "fp8": in_fp8}
MODELS = {
    "llama": {},
    "wide": {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64},
    "deep": {"layers": 4},
    "deeper": {"layers": 6},
    "shared-kv": {
        "model_type": "gemma4_text",
        "layer_types": ["full_attention"] * 3,
        "num_kv_shared_layers": 1,
        "vocab_size_per_layer_input": 256,
    },
    "biased": {"attention_bias": True},
    "gemma": {"model_type": "gemma3_text", "tie_word_embeddings": True},
    "gpt2": {"model_type": "gpt2"},
    "moe": {
        "model_type": "qwen3_moe",
        "num_experts": 3,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 128,
    },
}
IN_CI = [("auto_round", True), ("auto_round", False), ("nvfp4-fake-lm-head", True)]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    @functools.cache
    def make(name):
        return MAKERS.get(name, tiny_model)(tmp_path_factory.mktemp(name), **MODELS.get(name, {}))

    return make


@pytest.fixture(scope="module")
def straight(models, tmp_path_factory):
    @functools.cache
    def saved_by_stock(case, low_cpu_mem_usage=True, **changes):
        out = tmp_path_factory.mktemp("straight") / "out"
        arguments = None, case, models(job.source_of(case)), out
        ended = attempts.run(
            job.attempt, *arguments, low_cpu_mem_usage=low_cpu_mem_usage, **changes
        )
        assert ended.code == 0, ended
        return out

    return saved_by_stock


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def attempt(models, root, out):
    def run(case, code, source=None, **keywords):
        source = source or models(job.source_of(case))
        ended = attempts.run(job.attempt, root, case, source, out, **keywords)
        assert ended.code == code, ended
        return ended

    return run


def files(folder):
    found = {str(file.relative_to(folder)): file for file in folder.rglob("*") if file.is_file()}
    return {name: stepkeep.fingerprint(file) for name, file in found.items()}


def assert_same_files(out, straight):
    assert any(name.endswith((".safetensors", ".gguf")) for name in files(straight))
    assert files(out) == files(straight)


@pytest.mark.parametrize(
    ("case", "low"),
    [
        pytest.param(case, low, marks=[] if (case, low) in IN_CI else pytest.mark.matrix)
        for case in job.CASES
        for low in (True, False)
    ],
)
def test_killed_job_saves_what_stock_does(case, low, attempt, straight, root, out):
    stock = straight(case, low)
    attempt = functools.partial(attempt, case, low_cpu_mem_usage=low)
    attempt(KILLED, kill="layer:3")
    assert stepkeep.load(root).cursor == 2
    left = len(stepkeep.load(root).steps) - 2
    assert attempt(KILLED, kill="save").reached.count("layer") == left
    assert "layer" not in attempt(0).reached
    assert_same_files(out, stock)


@pytest.mark.parametrize(
    "kills",
    [
        ["batch:5", "pack:10", "shard:5"],
        pytest.param(["batch:1", "layer:2", "batch:4", "pack:1", "save"], marks=pytest.mark.matrix),
    ],
    ids="-".join,
)
def test_kills_while_tuning_packing_and_writing(kills, attempt, straight, out):
    attempt = functools.partial(attempt, "small-shards", install={"background": True})
    for kill in kills:
        attempt(KILLED, kill=kill)
    attempt(0)
    assert_same_files(out, straight("small-shards"))


@pytest.mark.matrix
@pytest.mark.parametrize("change", [{"seed": 1}, {"enable_quanted_input": False}], ids=str)
def test_draws_and_activations_change_the_model(change, straight):
    """Or the tests above would say nothing of them."""
    differing = differing_tensors(straight("auto_round", **change), straight("auto_round"))
    assert "model.layers.2.mlp.up_proj.qweight" in differing


@pytest.fixture
def fork(root):
    """Replaces the root with a fork of it that has no state."""

    def replace(at, **keywords):
        parent = root.rename(root.with_name(f"parent-{len(list(root.parent.iterdir()))}"))
        stepkeep.fork(parent, root, at=at, replay=True, **keywords)

    return replace


@pytest.mark.parametrize(
    "case",
    [pytest.param(c, marks=[] if c == "auto_round" else pytest.mark.matrix) for c in job.CASES],
)
def test_fork_replays_through_a_kill_to_its_parents_files(case, attempt, fork, root, out, tmp_path):
    attempt(case, 0)
    out.rename(tmp_path / "first")
    fork(at=2)
    assert "layer" not in attempt(case, KILLED, kill="restore:2").reached or case == "awq"
    assert stepkeep.load(root).cursor == 1
    left = len(stepkeep.load(root).steps) - 2
    # AWQ smooths a reused block again.
    assert attempt(case, 0).reached.count("layer") == left + (case == "awq")
    assert_same_files(out, tmp_path / "first")


@pytest.mark.matrix
@pytest.mark.parametrize("at", [3, 4])
def test_fork_after_the_blocks_ends_as_its_parent(at, attempt, fork, out, tmp_path):
    attempt("lm-head", 0)
    out.rename(tmp_path / "first")
    fork(at=at)
    assert attempt("lm-head", 0).reached.count("layer") == 4 - at
    assert_same_files(out, tmp_path / "first")


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("changes", "path"),
    [
        ({"iters": 6, "lr": 0.1}, "algorithms"),
        ({"layer_config": {"model.layers.2.mlp.up_proj": {"bits": 8}}}, "layer_config"),
    ],
)
def test_fork_with_other_settings_keeps_the_earlier_blocks(
    changes, path, attempt, fork, straight, out
):
    attempt("auto_round", 0)
    fork(at=2, allow_changes=[path])
    assert attempt("auto_round", 0, **changes).reached.count("layer") == 1
    changed = differing_tensors(out, straight("auto_round"))
    assert {name.split(".")[2] for name in changed} == {"2"}


@pytest.mark.matrix
def test_kept_block_cannot_get_another_scheme(attempt, fork):
    attempt("auto_round", KILLED, kill="layer:3")
    fork(at=1, allow_changes=["layer_config"])
    ended = attempt("auto_round", 1, layer_config={"model.layers.0.mlp.up_proj": {"bits": 8}})
    assert "another scheme: model.layers.0.mlp.up_proj.bits" in ended.output


def forget_generators(compressor):
    artifacts = type(stepkeep.Run("unused").artifacts)
    keep = artifacts.__setitem__
    artifacts.__setitem__ = lambda to, name, it: "generators/" in name or keep(to, name, it)


def allow_warnings(compressor):
    warnings.resetwarnings()


@pytest.mark.matrix
def test_fork_of_a_root_without_generators_warns(attempt, fork):
    attempt("auto_round", 0, edit=forget_generators)
    fork(at=2)
    ended = attempt("auto_round", 0, edit=allow_warnings)
    assert ended.reached.count("layer") == 1 and "draw other batches" in ended.output


def in_pairs(compressor):
    compressor.nblocks = 2


@pytest.mark.matrix
def test_blocks_that_are_tuned_in_pairs(attempt, straight, root, out):
    attempt("two-groups", KILLED, kill="layer:2", edit=in_pairs)
    assert stepkeep.load(root).steps[0].name == "model.layers.0+model.layers.1"
    assert attempt("two-groups", 0, edit=in_pairs).reached.count("layer") == 1
    assert_same_files(out, straight("two-groups", edit=in_pairs))


@pytest.mark.matrix
def test_blocks_that_were_tuned_in_pairs_are_replayed(attempt, fork, straight, out):
    attempt("auto_round", KILLED, kill="layer:2", edit=in_pairs)
    fork(at=1)
    assert attempt("auto_round", 0, edit=in_pairs).reached.count("layer") == 1
    assert_same_files(out, straight("auto_round", edit=in_pairs))


def as_if_on_a_gpu(compressor):
    describe = _tuned.Modules.describe

    def relabelled(modules):
        description, *rest = describe(modules)
        return description.replace(b'"cpu"', b'"cuda:9"'), *rest

    _tuned.Modules.describe = relabelled


@pytest.mark.matrix
def test_steps_of_a_gpu_are_restored_on_the_cpu_under_any(attempt, straight, out):
    attempt("int8", KILLED, kill="layer:3", edit=as_if_on_a_gpu)
    assert "layer" not in attempt("int8", 1).reached
    attempt("int8", 0, install={"device_check": "any"})
    assert_same_files(out, straight("int8"))


@pytest.mark.matrix
def test_job_with_torch_compile(attempt, straight, out):
    stock = straight("auto_round", enable_torch_compile=True)
    attempt("auto_round", KILLED, kill="layer:3", enable_torch_compile=True)
    attempt("auto_round", 0, enable_torch_compile=True)
    assert_same_files(out, stock)


@pytest.mark.matrix
def test_memory_option_and_format_may_change(attempt, straight, out):
    attempt("auto_round", KILLED, kill="layer:3", low_cpu_mem_usage=False)
    attempt("auto_round", 0)
    assert_same_files(out, straight("auto_round"))
    shutil.rmtree(out)
    assert "formats" in attempt("auto_gptq", 1).output.rpartition("stepkeep.Mismatch")[2]
    assert "layer" not in attempt("auto_gptq", 0, install={"allow_changes": ["formats"]}).reached
    assert_same_files(out, straight("auto_gptq"))


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, marks=[] if case == "mixed" else pytest.mark.matrix)
        for case in ("mixed", "auto_round-asym", "w2-alg-ext", "w3-per-channel", "uneven-groups")
    ],
)
def test_weights_are_stored_in_4_bits_or_not_at_all(case, attempt, root):
    attempt(case, 0)
    tensors = stepkeep.load(root).artifacts["layers/model.layers.1"].tensors()
    large = [tensor.nbytes for tensor in tensors.values() if tensor.numel() > 1024]
    # This case leaves one of the seven in 16 bits.
    assert large == [128 * 128 // 2] * (6 if case == "mixed" else 7)


def test_codes_give_back_every_bit_or_are_not_used(monkeypatch):
    monkeypatch.setattr(_codes, "_ELEMENTS_AT_ONCE", 16)
    layer = torch.nn.Linear(8, 5, dtype=torch.bfloat16)
    layer.group_size, layer.zp, layer.scale = 4, 8, torch.linspace(-1, 2, 10).view(5, 2) + 0.1
    steps = torch.arange(40).view(5, 8) % 16 - 8
    tuned = (steps * layer.scale.repeat_interleave(4, 1)).bfloat16()
    layer.weight.data.copy_(tuned)
    codes = _codes.encode(layer)
    layer.weight.data.zero_()
    _codes.decode_into(layer, codes)
    assert torch.equal(layer.weight.view(torch.int16), tuned.view(torch.int16))
    # It is 0, so only its sign changes.
    layer.weight.data[3, 0] *= -1
    assert _codes.encode(layer) is None


def test_unseeded_script_resumes_with_its_first_draws(attempt, root, out, tmp_path):
    attempt("auto_round", KILLED, rows_seed=None, kill="batch")
    shutil.copytree(root, tmp_path / "copy")
    attempt("auto_round", 0, rows_seed=None)
    out.rename(tmp_path / "unbroken")
    shutil.rmtree(root)
    (tmp_path / "copy").rename(root)

    attempt("auto_round", KILLED, rows_seed=None, kill="layer:3")
    attempt("auto_round", 0, rows_seed=None)
    assert_same_files(out, tmp_path / "unbroken")


@pytest.mark.parametrize(
    "by", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=pytest.mark.matrix)]
)
def test_signal_stops_after_the_layer(by, attempt, straight, command, root, out):
    install = {"background": True}
    ended = attempt("auto_round", 75, kill="batch:4", by=by, install=install)
    assert ended.reached.count("layer") == 2
    status = command("status", root)
    assert (status["state"], status["cursor"], status["steps"]) == ("stopped", 2, 3)
    assert attempt("auto_round", 0, install=install).reached.count("layer") == 1
    assert_same_files(out, straight("auto_round"))


def run_top(root, frame, compressor):
    run_top_in_a_layer(root, frame, compressor.model)


def test_top_names_the_layer_and_the_phase(attempt, command, root, tmp_path):
    edit = functools.partial(run_top, root, tmp_path / "frame")
    attempt("auto_round", KILLED, kill="layer:3", edit=edit)
    frame = json.loads((tmp_path / "frame").read_text())
    assert frame["workers"][0]["phase"] == "calibrating"
    assert frame["last_seen"]["step_name"] == "model.layers.1"
    assert command("status", root)["state"] == "interrupted"


def show_losses(_):
    """The tests of GPTQModel turn the log down in the process that attempts are forked from."""
    logging.disable(logging.NOTSET)


def test_tuned_layer_outside_the_blocks_is_a_step_and_each_step_logs_its_loss(
    attempt, command, root
):
    output = attempt("lm-head", 0, edit=show_losses).output
    reported = re.findall(r"loss iter 0: (\S+) -> iter 3: ([\d.e+-]+)", output)
    names = [step.name for step in stepkeep.load(root).steps]
    assert names == ["model.layers.0", "model.layers.1", "model.layers.2", "lm_head"]
    numbers = command("log", root)["numbers"]
    for name, column in (("initial_loss", 0), ("loss", 1)):
        logged = {row["step_name"]: row["value"] for row in numbers if row["name"] == name}
        assert logged == {
            step: float(row[column]) for step, row in zip(names, reported, strict=True)
        }


def halve(name, compressor):
    compressor.model.get_parameter(name).data /= 2


def change_padding_and_frequencies(compressor):
    compressor.tokenizer.pad_token = "w5"
    compressor.model.model.rotary_emb.inv_freq /= 2


def add_buffer(compressor):
    compressor.model.model.layers[0].mlp.register_buffer("offset", torch.ones(2))


def test_change_is_refused_by_name_and_loses_nothing(attempt, straight, out, tmp_path, monkeypatch):
    def refusal(**changes):
        ended = attempt("auto_round", 1, **changes)
        assert "batch" not in ended.reached
        return ended.output.rpartition("stepkeep.Mismatch")[2]

    attempt("auto_round", KILLED, kill="layer:3")
    changes = {"iters": 4, "lr": 0.1, "rows_seed": 1, "batch_size": 4, "seed": 5}
    with monkeypatch.context() as patch:
        patch.setenv("AR_ACT_SCALE", "0.5")
        other = tiny_model(tmp_path / "other", seed=1)
        output = refusal(source=other, layer_config=job.MIXED, **changes)
    names = "iters lr data weights batch_size seed layer_config AR_ACT_SCALE"
    for name in names.split():
        assert f"{name}:" in output
    inside, outside = "model.layers.1.mlp.up_proj.weight", "model.embed_tokens.weight"
    assert inside in refusal(edit=functools.partial(halve, inside))
    assert "weights_outside_blocks:" in refusal(edit=functools.partial(halve, outside))
    assert "model.layers.0.mlp.offset" in refusal(edit=add_buffer)
    output = refusal(edit=change_padding_and_frequencies)
    assert "settings.pad_token_id:" in output
    assert "modules.inv_freq:" in output
    assert attempt("auto_round", 0).reached.count("layer") == 1
    assert_same_files(out, straight("auto_round"))


def two_jobs(root, source, out):
    out.mkdir(exist_ok=True)
    job.attempt(root, "auto_round", source, out / "first")
    job.quantize("mxfp4", source, out / "second")


@pytest.mark.matrix
def test_second_job_has_a_root_of_its_own(models, root, tmp_path):
    source, ours, stock = models("llama"), tmp_path / "ours", tmp_path / "stock"
    assert attempts.run(two_jobs, None, source, stock).code == 0
    assert attempts.run(two_jobs, root, source, ours, kill="layer:6").code == KILLED
    assert (stepkeep.load(root).finished, stepkeep.load(root / "job-2").cursor) == (True, 2)
    ended = attempts.run(two_jobs, root, source, ours)
    assert (ended.code, ended.reached.count("layer")) == (0, 1), ended
    assert_same_files(ours, stock)


@pytest.mark.s3
@pytest.mark.matrix
def test_job_resumes_from_the_mirror_alone(attempt, straight, root, out, url):
    attempt("auto_round", 75, kill="layer:2", by=signal.SIGTERM, install={"mirror": url})
    shutil.rmtree(root)
    assert attempt("auto_round", 0, install={"mirror": url}).reached.count("layer") == 1
    assert_same_files(out, straight("auto_round"))


def python(folder, *words):
    words = [sys.executable, *map(str, words)]
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    return subprocess.run(words, cwd=folder, env=offline, capture_output=True, text=True)


@pytest.mark.matrix
def test_launcher_resumes_a_script_that_is_not_edited(models, root, out, tmp_path):
    launcher = ["-m", "stepkeep.autoround", "--background=False", root]
    script = [job.__file__, "auto_round", models("llama")]
    assert python(tmp_path, *script, "stock").returncode == 0
    assert python(tmp_path, *launcher, *script, out, "layer:3").returncode == KILLED
    assert stepkeep.load(root).cursor == 2
    assert (ours := python(tmp_path, *launcher, *script, out)).returncode == 0, ours.stderr
    assert_same_files(out, tmp_path / "stock")


@pytest.mark.matrix
def test_launcher_resumes_its_own_command(models, start, wait_for_commit, root, out, tmp_path):
    (rows := tmp_path / "rows.json").write_text(json.dumps(texts(8)))
    options = ["--model", models("deeper"), "--dataset", rows, "--nsamples=8", "--seqlen=32"]
    options += ["--iters=40", "--batch_size=2", "--device_map=cpu", "--disable_torch_compile"]
    stock = python(tmp_path, "-m", "auto_round", *options, "--output_dir=stock")
    assert stock.returncode == 0, stock.stderr

    launcher = ["stepkeep.autoround", root, *options, "--output_dir", out]
    for by, code in ((signal.SIGTERM, 75), (signal.SIGKILL, KILLED)):
        process = start(PurePath("-m"), *launcher, stderr=subprocess.DEVNULL)
        wait_for_commit(process, root)
        process.send_signal(by)
        assert process.wait() == code
    left = 6 - stepkeep.load(root).cursor
    assert (ours := python(tmp_path, "-m", *launcher)).returncode == 0, ours.stderr
    assert ours.stderr.count("layers in the block") == left < 5
    assert_same_files(out, tmp_path / "stock")


@pytest.mark.parametrize(
    ("case", "changes", "named"),
    [
        ("mxfp4", {"rotation_config": "default"}, "the algorithm RotationConfig"),
        ("fp8-static", {"static_attention_dtype": "fp8"}, "the option static_attention_dtype"),
        ("nvfp4", {"static_kv_dtype": "nvfp4"}, "the option static_kv_dtype='nvfp4'"),
        ("auto_round", {"lr_scheduler": range(1)}, "the option lr_scheduler"),
        ("rtn", {"disable_model_free": False}, "model-free mode"),
        ("auto_round", {"source": "shared-kv"}, "num_kv_shared_layers"),
    ],
)
def test_unknown_thing_is_refused_before_any_work(case, changes, named, attempt, models, root):
    ended = attempt(case, 1, **changes | {"source": models(changes.get("source", "llama"))})
    message = ended.output.rpartition("stepkeep.Invalid")[2]
    assert named in message
    assert "allow_unknown=True" in message
    assert (ended.reached, (root / "CURRENT").exists()) == ([], False)


@pytest.mark.matrix
def test_unknown_thing_can_be_tried(attempt, straight, out):
    changes = {"rotation_config": "default"}
    attempt = functools.partial(attempt, "mxfp4", install={"allow_unknown": True}, **changes)
    attempt(KILLED, kill="layer:3")
    assert attempt(0).reached.count("layer") == 1
    assert_same_files(out, straight("mxfp4", **changes))


def remember_an_object(compressor):
    layer = compressor.model.model.layers[0].mlp
    layer.register_forward_hook(lambda module, *_: setattr(module, "memory", object()))


def test_change_that_cannot_be_saved_is_refused_before_the_commit(attempt, root):
    assert "model.layers.0.mlp.memory" in attempt("auto_round", 1, edit=remember_an_object).output
    with pytest.raises(stepkeep.NotFound):
        stepkeep.load(root)


def test_own_resume_is_refused(attempt, monkeypatch, tmp_path):
    monkeypatch.setenv("AR_RESUME_DIR", str(tmp_path / "own"))
    ended = attempt("auto_round", 1, install={"allow_unknown": True})
    assert "stepkeep.Invalid: AR_RESUME_DIR" in ended.output


def diffusion_job(root):
    """It must be refused before anything is asked of the pipeline, so there is none."""
    stepkeep.autoround.install(root)
    DiffusionMixin.quantize(None)


def test_diffusion_model_is_refused_before_it_is_calibrated(root):
    output = attempts.run(diffusion_job, root).output
    assert "a diffusion model" in output.rpartition("stepkeep.Invalid")[2]


def test_moved_seam_is_refused_at_install(root, monkeypatch):
    stock = CompressionOrchestrator.quantize
    monkeypatch.delattr(AlgorithmComposer, "compress_block")
    with pytest.raises(stepkeep.Error, match=r"compress_block is missing.*0\.16\.1"):
        stepkeep.autoround.install(root)
    assert CompressionOrchestrator.quantize is stock
    assert not root.exists()


def installed_twice_and_uninstalled(root, source, out):
    stepkeep.autoround.install(root.with_name("replaced"))
    job.attempt(root, "auto_round", source, out)
    stepkeep.autoround.uninstall()
    job.quantize("auto_round", source, out)


def test_uninstall_gives_the_host_back(models, root, out):
    ended = attempts.run(installed_twice_and_uninstalled, root, models("llama"), out)
    assert (ended.code, ended.reached.count("layer")) == (0, 6), ended
    assert stepkeep.load(root).finished
    assert list(root.parent.glob("*/CURRENT")) == [root / "CURRENT"]
    assert not (root / "job-2").exists()
