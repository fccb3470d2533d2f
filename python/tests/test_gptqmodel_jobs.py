"""Whole jobs of the real GPTQModel on tiny models, against the same jobs run straight by it."""

import csv
import functools
import hashlib
import json
import random
import re
import shutil
import signal
import statistics

import pytest
import stepkeep
import torch
from gptq_attempts import assert_same_output, attempts, build, job, kill_everywhere, layers
from plugin_jobs import KILLED, differing_tensors, reach
from stepkeep.gptqmodel import _types

MIXED = {
    r"-:model\.layers\.[13]\.": {},
    r"model\.layers\.0\.mlp": {"bits": 8, "group_size": 64, "sym": False, "desc_act": False},
    r"model\.layers\.0\.": {"bits": 2, "mse": 2.4, "damp_percent": 0.1},
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    @functools.cache
    def built(model_type):
        folder = tmp_path_factory.mktemp(model_type) / "model"
        assert attempts.run(build, model_type, folder).code == 0
        return folder

    return built


@pytest.fixture(scope="module")
def source(models):
    """A model of a type for which GPTQModel itself has no checkpoints."""
    return models("qwen3")


@pytest.fixture(scope="module")
def straight(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("straight")
    assert attempts.run(job, source, folder).code == 0
    return folder


def stopped_after_first_layer(source, folder, by=signal.SIGTERM, install=None, **keywords):
    ended = attempts.run(job, source, folder, install=install or {}, kill="work", by=by, **keywords)
    assert (ended.code, layers(ended)) == (75, [0])
    assert "Traceback" not in ended.output


def refusal(source, folder, install=None, **keywords):
    ended = attempts.run(job, source, folder, install=install or {}, **keywords)
    assert (ended.code, ended.reached) == (1, [])
    return ended.output.rpartition("Traceback")[2]


def test_job_that_is_killed_in_each_layer_and_in_the_save(source, straight, tmp_path):
    kill_everywhere(source, tmp_path, [0, 1, 2, 3], install={})
    assert_same_output(tmp_path, straight)


@pytest.fixture(scope="module")
def parent(source, tmp_path_factory):
    """A finished job that retains the cursors 3 and 4."""
    folder = tmp_path_factory.mktemp("parent")
    assert attempts.run(job, source, folder, install={}).code == 0
    return folder


def test_fork_with_other_damping_keeps_the_earlier_layers_and_their_losses(
    source, parent, command, tmp_path
):
    allowed = ["quantization.damp_percent"]
    stepkeep.fork(parent / "ckpt", tmp_path / "ckpt", at=3, allow_changes=allowed)
    ended = attempts.run(job, source, tmp_path, install={}, damp_percent=0.5)
    assert (ended.code, layers(ended)) == (0, [3])
    changed = differing_tensors(tmp_path / "out", parent / "out")
    assert {name.split(".")[2] for name in changed} == {"3"}

    with (tmp_path / "out/quant_log.csv").open() as file:
        rows = list(csv.DictReader(file))
    theirs = [[float(row["loss"]) for row in rows if row["layer"] == str(n)] for n in range(4)]
    logged = [row["value"] for row in command("log", tmp_path / "ckpt")["numbers"]]
    assert logged == [number for each in theirs for number in (statistics.fmean(each), max(each))]


@pytest.mark.matrix
def test_fork_with_no_change_ends_as_its_parent_and_other_bits_are_for_later_layers(
    source, parent, tmp_path
):
    for name in ("same", "bits"):
        allowed = ["quantization.bits", "quantization.dynamic", "dynamic_order"]
        stepkeep.fork(parent / "ckpt", tmp_path / name / "ckpt", at=3, allow_changes=allowed)
    assert layers(attempts.run(job, source, tmp_path / "same", install={})) == [3]
    assert_same_output(tmp_path / "same", parent)
    assert "is finished with bits=4" in refusal(source, tmp_path / "bits", bits=8)
    last = {r"model\.layers\.3\.": {"bits": 8}}
    ended = attempts.run(job, source, tmp_path / "bits", install={}, dynamic=last)
    assert (ended.code, layers(ended)) == (0, [3])


@pytest.mark.matrix
def test_fork_with_no_state_is_refused_with_the_way_out(source, parent, tmp_path):
    stepkeep.fork(parent / "ckpt", tmp_path / "ckpt", at=1)
    assert "keep_every" in refusal(source, tmp_path)


def _as_if_on_gpus(call):
    from gptqmodel.looper import gptq_checkpoint

    adapter = gptq_checkpoint.QuantizationCheckpointAdapter
    capture = adapter.capture

    def relabelled(self):
        state, artifacts = capture(self)
        assigned = state["execution"]["module_devices"]
        assigned.update(dict.fromkeys(assigned, "cuda:1"))
        return state | {"cuda_rng": [torch.zeros(16, dtype=torch.uint8)] * 2}, artifacts

    adapter.capture = relabelled
    gptq_checkpoint.checkpoint_device_topology = lambda pools: {"gpu_count": 2}


@pytest.mark.matrix
def test_job_of_other_devices_resumes_under_any(source, straight, tmp_path):
    stopped_after_first_layer(source, tmp_path, before=_as_if_on_gpus)
    assert "device_topology.gpu_count" in refusal(source, tmp_path)
    ended = attempts.run(job, source, tmp_path, install={"device_check": "any"})
    assert (ended.code, layers(ended)) == (0, [1, 2, 3])
    assert "may not be bit-exact" in ended.output
    assert_same_output(tmp_path, straight)


def _long(*values, id):
    return pytest.param(*values, id=id, marks=pytest.mark.matrix)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        pytest.param("qwen3", {"method": "awq"}, id="awq"),
        pytest.param("qwen3", {"dynamic": MIXED}, id="dynamic"),
        _long("qwen3", {"dynamic": MIXED | {r"-:.*\.q_proj": {}}, "desc_act": True}, id="desc-act"),
        _long("qwen3", {"method": "awq", "dynamic": {r"-:.*\.[13]\.": {}}}, id="awq-dynamic"),
        _long("qwen3_moe", {"dynamic": MIXED | {r"-:.*experts\.1\.": {}}}, id="moe-dynamic"),
        _long("gemma4_text", {"dynamic": MIXED}, id="shared-keys-dynamic"),
        _long("qwen3", {"call": {"batch_size": 2}}, id="padded-batches"),
    ],
)
def test_other_settings_resume(models, tmp_path, model_type, settings):
    source = models(model_type)
    stock = attempts.run(job, source, tmp_path / "stock", **settings)
    assert stock.code == 0
    kill_everywhere(source, tmp_path, layers(stock), install={}, **settings)
    assert_same_output(tmp_path, tmp_path / "stock")
    assert stepkeep.load(tmp_path / "ckpt").finished


def test_kill_just_after_a_boundary_repeats_nothing_without_background(source, tmp_path):
    ended = attempts.run(job, source, tmp_path, install={"background": False}, kill="layer-1")
    assert (ended.code, stepkeep.load(tmp_path / "ckpt").cursor) == (KILLED, 1)


def test_last_quantized_layer_is_committed_whatever_the_interval(source, tmp_path):
    keywords = {"install": {"interval": "time:10h"}, "dynamic": MIXED}
    assert attempts.run(job, source, tmp_path, kill="work:3", **keywords).code == KILLED
    ended = attempts.run(job, source, tmp_path, **keywords)
    assert (ended.code, layers(ended)) == (0, [])

    keywords["dynamic"] = dict(reversed(MIXED.items()))
    assert "dynamic_order" in refusal(source, tmp_path, **keywords)


def _forget_activations(call):
    from gptqmodel.looper.loop_processor import LoopProcessor

    LoopProcessor.load_continuation_state_dict = lambda *_: None


@pytest.mark.matrix
def test_comparison_notices_a_resume_that_lost_its_state(source, straight, tmp_path):
    stopped_after_first_layer(source, tmp_path)
    assert attempts.run(job, source, tmp_path, install={}, before=_forget_activations).code == 0
    assert differing_tensors(tmp_path / "out", straight / "out")


def _note_ticks(call):
    tick = stepkeep.Run.tick

    def noted(run, phase=None):
        tick(run, phase)
        with open("ticks", "a") as file:
            print(phase, file=file)

    stepkeep.Run.tick = noted


def test_ctrl_c_stops_after_a_layer_that_had_phases_and_ticks(source, tmp_path):
    stopped_after_first_layer(source, tmp_path, signal.SIGINT, before=_note_ticks)
    snapshot = stepkeep.load(tmp_path / "ckpt")
    assert (snapshot.cursor, snapshot.steps[0].name) == (1, "model.layers.0")
    ticks = (tmp_path / "ticks").read_text().split()
    assert [tick for tick in ticks if tick != "None"][:3] == [
        "hashing",
        "calibrating",
        "quantizing",
    ]
    # Two for each of the four groups of modules, and one for each of the seven modules.
    assert ticks.count("None") >= 15


def _as_first_release(call):
    """Its identity was GPTQModel's, with the SHA-256 of each file, and nothing else."""
    from stepkeep.gptqmodel._adapter import Adapter

    run = stepkeep.Run
    stepkeep.Run = lambda root, identity, **keywords: run(root, **keywords)
    Adapter.bind = lambda adapter, context: adapter._inner.bind(context)


def _with_another_weight(source, folder):
    weights = shutil.copytree(source, folder) / "model.safetensors"
    data = bytearray(weights.read_bytes())
    data[-2] ^= 1
    weights.write_bytes(data)
    return folder


def test_root_of_the_first_release_resumes_with_the_same_weights_only(source, straight, tmp_path):
    stopped_after_first_layer(source, tmp_path, before=_as_first_release)
    error = refusal(_with_another_weight(source, tmp_path / "other"), tmp_path)
    assert re.findall(r"(\S+): checkpoint has", error) == ["source.model.safetensors"]

    ended = attempts.run(job, source, tmp_path, install={})
    assert (ended.code, layers(ended)) == (0, [1, 2, 3])
    assert_same_output(tmp_path, straight)


def test_model_in_the_hub_cache_counts_by_the_hubs_digests(source, straight, tmp_path):
    repository, commit = tmp_path / "hub/models--some--model", "c" * 40
    blobs, cached = repository / "blobs", repository / "snapshots" / commit
    for folder in (blobs, cached):
        folder.mkdir(parents=True)
    digests = {
        file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in source.iterdir()
    }
    for name, digest in digests.items():
        shutil.copy(source / name, blobs / digest)
        (cached / name).symlink_to(f"../../blobs/{digest}")

    def stored():
        return stepkeep.load(tmp_path / "ckpt").identity["source"]["model.safetensors"]

    stopped_after_first_layer(cached, tmp_path)
    assert stored() == digests["model.safetensors"]
    # A plain copy is the same model, and so is the cache after that.
    ended = attempts.run(job, source, tmp_path, install={}, kill="work", by=signal.SIGTERM)
    assert (ended.code, layers(ended)) == (75, [1])
    assert stored().endswith(stepkeep.fingerprint(source / "model.safetensors"))
    assert "source.model.safetensors" in refusal(
        _with_another_weight(source, tmp_path / "other"), tmp_path
    )
    ended = attempts.run(job, cached, tmp_path, install={})
    assert (ended.code, layers(ended)) == (0, [2, 3])
    assert_same_output(tmp_path, straight)


def _version(version, call):
    from stepkeep._plugin import Host

    Host.version = version


def _other_rows(call):
    call["calibration"][0]["input_ids"][0] ^= 1


def _after_loading(change, call):
    from gptqmodel import GPTQModel

    load = GPTQModel.load
    GPTQModel.load = lambda *arguments: change(model := load(*arguments)) or model


def _rescale(model):
    model.model.model.layers[0].self_attn.scaling = 1.0


def _call_before_saving(model):
    save = model.save
    model.save = lambda folder: model.model(torch.arange(4, 20)[None]) and save(folder)


def test_model_can_be_called_after_a_resume(source, straight, tmp_path):
    stopped_after_first_layer(source, tmp_path)
    before = functools.partial(_after_loading, _call_before_saving)
    assert attempts.run(job, source, tmp_path, install={}, before=before).code == 0
    assert_same_output(tmp_path, straight)


def test_changes_are_refused_by_name(source, tmp_path):
    stopped_after_first_layer(source, tmp_path)
    assert "quantization.bits" in refusal(source, tmp_path, bits=8)
    assert "calibration: " in refusal(source, tmp_path, before=_other_rows)
    rescaled = functools.partial(_after_loading, _rescale)
    assert "modules.scaling: " in refusal(source, tmp_path, before=rescaled)
    assert "gptqmodel: " in refusal(source, tmp_path, before=functools.partial(_version, "7.7.1"))
    assert "script: " in refusal(source, tmp_path, install={"identity": {"mine": 1}})


def test_what_is_untested_is_refused_by_name_before_the_first_layer(source, models, tmp_path):
    options = {"true_sequential": False, "dynamic": {".*": {"static_groups": True}}}
    error = refusal(source, tmp_path, before=functools.partial(_version, "8.0.0"), **options)
    for name in ("gptqmodel 8.0.0", "true_sequential", "static_groups", "allow_unknown=True"):
        assert name in error
    assert "the method qqq" in refusal(source, tmp_path, method="qqq", group_size=-1)
    assert "group_size in dynamic with awq" in refusal(
        source, tmp_path, method="awq", dynamic=MIXED
    )
    assert "the model type bloom with awq" in refusal(models("bloom"), tmp_path, method="awq")
    assert not (tmp_path / "ckpt").exists()
    stopped_after_first_layer(source, tmp_path, install={"allow_unknown": True}, **options)


def test_type_that_failed_is_refused_even_with_allow_unknown(models, tmp_path):
    error = refusal(models("apertus"), tmp_path, install={"allow_unknown": True})
    assert _types.FAILED["apertus", "gptq"] in error


def _draw_rows(call):
    rows = call["calibration"]
    for row in rows:
        row["input_ids"][0] = random.randrange(3, 128)
    with open("rows", "a") as file:
        print(json.dumps([row["input_ids"].tolist() for row in rows]), file=file)


def _two_jobs(source, folder):
    def first(call):
        from gptqmodel import GPTQModel, QuantizeConfig

        _draw_rows(call)
        model = GPTQModel.load(str(source), QuantizeConfig(bits=8, group_size=32, device="cpu"))
        model.quantize(**call)
        reach("work")

    job(source, folder, install={"root": "ckpt"}, checkpoint=None, before=first)


def test_installed_root_serves_each_job_of_an_unseeded_script(source, tmp_path):
    assert attempts.run(_two_jobs, source, tmp_path, kill="work:3").code == KILLED
    ended = attempts.run(_two_jobs, source, tmp_path)
    assert (ended.code, layers(ended)[:2]) == (0, [2, 3])
    first, second = (tmp_path / "rows").read_text().splitlines()
    assert first == second
    for root, bits in (("ckpt", 8), ("ckpt/job-2", 4)):
        snapshot = stepkeep.load(tmp_path / root)
        assert snapshot.finished and snapshot.identity["quantization"]["bits"] == bits


def _shuffle_many(call):
    rows = call["calibration"]
    call["calibration"] = [{key: row[key][n:] for key in row} for row in rows for n in range(3)]
    call["calibration_sort"] = "shuffle"


def test_unseeded_shuffle_is_drawn_again(source, tmp_path):
    stopped_after_first_layer(source, tmp_path, before=_shuffle_many)
    keywords = {"install": {}, "before": _shuffle_many, "by": signal.SIGTERM}
    ended = attempts.run(job, source, tmp_path, kill="work", **keywords)
    assert (ended.code, layers(ended)) == (75, [1])
