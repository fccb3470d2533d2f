"""The real llm-compressor on stepkeep, against stock llm-compressor run straight."""

import functools
import json
import shutil
import signal
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

import llmcompressor_job as job
import pytest
import stepkeep
import torch
from llmcompressor.entrypoints import Oneshot
from llmcompressor.observers import Observer
from llmcompressor.observers.min_max import MemorylessMinMaxObserver
from llmcompressor.pipelines.sequential import pipeline
from plugin_jobs import (
    KILLED,
    Attempts,
    assert_same_model,
    differing_tensors,
    run_top_in_a_layer,
    saved_tensors,
    tiny_model,
)

attempts = Attempts("llmcompressor_job")

MODELS = {
    "llama": {},
    "odd": {"intermediate_size": 144},
    "gemma": {"model_type": "gemma3_text", "tie_word_embeddings": True},
    "moe": {
        "model_type": "qwen3_moe",
        "num_experts": 3,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 128,
    },
}
IN_CI = ["smoothquant-gptq", "disk-awq", "layerwise-gptq", "crops"]
WEIGHT_BYTES = 128 * 128 * 2


def mostly_in_matrix(cases, in_ci):
    return [pytest.param(case, marks=[] if case in in_ci else pytest.mark.matrix) for case in cases]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return functools.cache(lambda name: tiny_model(tmp_path_factory.mktemp(name), **MODELS[name]))


@pytest.fixture(scope="module")
def straight(models, tmp_path_factory):
    @functools.cache
    def saved_by_stock(case):
        out = tmp_path_factory.mktemp("straight") / "out"
        ended = attempts.run(job.attempt, None, case, models(job.source_of(case)), out)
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
        assert code in (None, ended.code), ended
        return ended

    return run


def stored_bytes(root):
    return sum(file.stat().st_size for file in (root / "objects").iterdir())


@pytest.mark.parametrize("case", mostly_in_matrix(job.CASES, IN_CI))
def test_killed_job_saves_what_stock_does(case, attempt, straight, root, out):
    attempt = functools.partial(attempt, case, install={"allow_unknown": case == "quip"})
    # A pass without data that comes first is no part of the plan, and runs in every attempt.
    again = int(case in ("rounding-then-gptq", "quip"))
    attempt(KILLED, kill=f"layer:{again + 3}")
    assert stepkeep.load(root).cursor == 2
    passes = [step.name.split()[0] for step in stepkeep.load(root).steps]
    if (first := passes.count(passes[0])) < len(passes):
        attempt(KILLED, kill="pass:2")
        assert stepkeep.load(root).cursor == first
        attempt(KILLED, kill="layer:3")
    elif case.endswith("by-linear"):
        for _ in range(4):
            attempt(KILLED, kill="layer:2")

    left = len(passes) - stepkeep.load(root).cursor
    assert attempt(KILLED, kill="save").reached.count("layer") == again + left
    shutil.rmtree(out)
    assert attempt(0).reached.count("layer") == again
    assert_same_model(out, straight(case))


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("case", "options", "error"),
    [
        ("autoround", {"disk": True}, "KeyError"),
        ("awq", {"layerwise_compression": True}, "no attribute 'weight'"),
    ],
)
def test_what_stock_cannot_do_fails_the_same_way(case, options, error, models, root, out):
    for each in (None, root):
        ended = attempts.run(job.attempt, each, case, models("llama"), out, **options)
        assert (ended.code, error in ended.output) == (1, True), ended


@pytest.mark.matrix
def test_other_draws_give_another_model(models, straight, out):
    """Or the test above would say nothing of the generators."""
    case = "smoothquant-gptq"
    assert attempts.run(job.attempt, None, case, models("llama"), out, seed=1).code == 0
    assert differing_tensors(out, straight(case))


@pytest.mark.parametrize("case", mostly_in_matrix(["fp8-static", "disk-fp8", "pinned"], ["pinned"]))
def test_weights_left_as_in_the_source_are_not_stored(case, attempt, root, monkeypatch):
    attempt(case, 0, install={"keep_last": 2}, num_calibration_samples=1)
    # The model has 21 such weights. What is stored is scales, activations and descriptions.
    assert stored_bytes(root) < 4 * WEIGHT_BYTES


NOT_REPLAYED = ("autoround", "layerwise", "moe-layerwise", "nvfp4-gptq-by-linear")


@pytest.mark.parametrize("case", mostly_in_matrix(job.CASES, []))
def test_fork_with_no_change_saves_what_stock_does(case, attempt, straight, root, out):
    attempt = functools.partial(attempt, case, install={"allow_unknown": case == "quip"})
    again = int(case in ("rounding-then-gptq", "quip"))
    attempt(0)
    parent = root.rename(root.with_name("parent"))
    steps = len(stepkeep.load(parent).steps)
    # In that case the second pass replaces all that most steps of the first have saved.
    for at in [2, steps - 1] if case == "smoothquant-by-linear" else sorted({2, 3, steps - 2}):
        shutil.rmtree(out, ignore_errors=True)
        shutil.rmtree(root, ignore_errors=True)
        stepkeep.fork(parent, root, at=at, replay=True)
        if case.startswith(NOT_REPLAYED) and (ended := attempt(None)).code:
            assert "fork at one of the generations that" in ended.output, ended
            continue
        if not out.exists():
            assert attempt(0).reached.count("layer") == again + steps - at
        assert_same_model(out, straight(case))


def test_fork_with_other_damping_is_killed_in_its_replay(attempt, command, root, out, tmp_path):
    attempt("gptq", 0, seed=None)
    parent, first = root.rename(tmp_path / "parent"), out.rename(tmp_path / "first")
    damping = "recipe.0.GPTQModifier.dampening_frac"
    options = ["--before", "model.layers.2", "--allow-change", damping, "--replay"]
    command("fork", parent, root, *options, "--allow-change", "recipe")
    refused = attempt("gptq", 1, seed=None, recipe=job.gptq("W8A16"))
    assert "gives model.layers.0.self_attn.q_proj another scheme" in refused.output
    shutil.rmtree(root)
    command("fork", parent, root, *options)
    changed = {"seed": None, "recipe": job.gptq(dampening_frac=0.5)}
    assert attempt("gptq", KILLED, kill="replay:3", **changed).reached.count("layer") == 0
    assert stepkeep.load(root).cursor == 2
    assert attempt("gptq", 0, **changed).reached == ["pass", "replay", "layer", "save"]
    assert {name.split(".")[2] for name in differing_tensors(out, first)} == {"2"}
    losses = [[row["value"] for row in command("log", each)["numbers"]] for each in (parent, root)]
    assert [old == new > 0 for old, new in zip(*losses, strict=True)] == [True, True, False]


@pytest.mark.matrix
def test_job_goes_from_four_ranks_to_two_and_to_three(root, out, tmp_path):
    source, seen = tiny_model(tmp_path / "model", layers=6), tmp_path / "seen"

    def ranks(size, kill=None):
        meeting = tmp_path / uuid.uuid4().hex
        seen.write_text("")

        def rank(number):
            keywords = {"ranks": (number, meeting, size), "kill": kill if number else None}
            keywords |= {"script": job.quantize_divided_rows}
            return attempts.run(job.attempt, root, source, out, seen, **keywords)

        with ThreadPoolExecutor(size) as pool:
            ended = list(pool.map(rank, range(size)))
        assert (ended[1].code == KILLED) if kill else not any(each.code for each in ended), ended
        return sorted(seen.read_text().splitlines())

    def each_row_once(*layers):
        return [f"model.layers.{n}.self_attn.q_proj {row}" for n in layers for row in range(20, 27)]

    # The step in which a kill comes has been calibrated, and is done again.
    assert ranks(4, "layer:3") == each_row_once(0, 1)
    assert ranks(2, "layer:1") == each_row_once(1)
    assert ranks(2, "layer:3") == each_row_once(1, 2, 3)
    assert ranks(3, "layer:2") == each_row_once(3, 4)
    assert ranks(3) == each_row_once(4, 5)
    assert len([name for name in saved_tensors(out) if name.endswith("weight_packed")]) == 6 * 7


def test_unseeded_script_resumes_with_its_first_draws(attempt, root, out, tmp_path):
    attempt("smoothquant-gptq", KILLED, seed=None, kill="layer")
    shutil.copytree(root, tmp_path / "copy")
    attempt("smoothquant-gptq", 0, seed=None)
    out.rename(tmp_path / "unbroken")
    shutil.rmtree(root)
    (tmp_path / "copy").rename(root)

    attempt("smoothquant-gptq", KILLED, seed=None, kill="layer:3")
    attempt("smoothquant-gptq", 0, seed=None)
    assert_same_model(out, tmp_path / "unbroken")


@pytest.mark.parametrize(
    "by", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=pytest.mark.matrix)]
)
def test_signal_stops_after_the_layer(by, attempt, straight, command, root, out):
    case, install = "smoothquant-gptq", {"background": True}
    ended = attempt(case, 75, kill="layer:2", by=by, install=install)
    assert ended.reached.count("layer") == 2
    status = command("status", root)
    assert (status["state"], status["cursor"], status["steps"]) == ("stopped", 2, 8)
    assert [step.name for step in stepkeep.load(root).steps[3:6]] == [
        "SmoothQuant model.layers.2",
        "GPTQ model.embed_tokens",
        "GPTQ model.layers.0",
    ]
    attempt(case, 0, install=install)
    assert_same_model(out, straight(case))


def test_top_and_status_name_the_layer_and_the_phase(attempt, command, root, tmp_path):
    edit = functools.partial(run_top_in_a_layer, root, tmp_path / "frame")
    attempt("gptq", KILLED, kill="layer:3", edit=edit)
    frame, status = json.loads((tmp_path / "frame").read_text()), command("status", root)
    assert (frame["state"], status["state"]) == ("running", "interrupted")
    assert frame["workers"][0]["phase"] == "calibrating"
    assert frame["last_seen"]["step_name"] == "GPTQ model.layers.1"
    assert status["last_seen"]["step_name"] == "GPTQ model.layers.1"


def halve_a_weight(model):
    model.model.layers[2].mlp.up_proj.weight.data /= 2


def test_change_is_refused_by_name_and_loses_nothing(attempt, straight, root, out, tmp_path):
    case = "smoothquant-gptq"
    attempt(case, KILLED, kill="layer:3")
    recipe = [job.SmoothQuantModifier(smoothing_strength=0.8), job.gptq("W8A8", block_size=64)]
    other = tiny_model(tmp_path / "other", seed=1)
    changed = {"recipe": recipe, "rows_seed": 1, "batch_size": 2, "seed": 5}
    output = attempt(case, 1, source=other, **changed).output.rpartition("stepkeep.Mismatch")[2]
    for name in (
        "GPTQModifier.block_size",
        "data",
        "batches",
        "weights",
        "settings.batch_size",
        "seed",
    ):
        assert f"{name}:" in output
    assert "model.layers.2.mlp.up_proj.weight" in attempt(case, 1, edit=halve_a_weight).output
    assert attempt(case, 0).reached.count("layer") == 6
    assert_same_model(out, straight(case))


def draw_more(model):
    torch.rand(3)


def halve_frequencies(model):
    model.model.rotary_emb.inv_freq /= 2


def test_batches_count_as_the_model_gets_them(attempt, straight, out):
    def refusal(**changes):
        return attempt("crops", 1, **changes).output.rpartition("stepkeep.Mismatch")[2]

    attempt("crops", KILLED, kill="layer:3")
    assert "batches:" in refusal(rows=functools.partial(job.crops, seed=1))
    assert "modules.inv_freq:" in refusal(edit=halve_frequencies)
    # The loader shuffles as it first did, whatever the script drew before.
    attempt("crops", 0, edit=draw_more)
    assert_same_model(out, straight("crops"))


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("script", "folders"),
    [(job.quantize_two_models, ["first", "second"]), (job.quantize_one_model_twice, ["."])],
)
def test_second_job_has_a_root_of_its_own(script, folders, models, root, tmp_path):
    run = functools.partial(attempts.run, job.attempt, script=script)
    source, ours, stock = models("llama"), tmp_path / "ours", tmp_path / "stock"
    assert run(None, source, stock).code == 0
    assert run(root, source, ours, kill="layer:7").code == KILLED
    assert (stepkeep.load(root).finished, stepkeep.load(root / "job-2").cursor) == (True, 2)
    ended = run(root, source, ours)
    assert (ended.code, ended.reached.count("layer")) == (0, 2), ended
    for name in folders:
        assert_same_model(ours / name, stock / name)


@pytest.mark.matrix
def test_job_that_oneshot_loads_and_saves_resumes(models, root, out, tmp_path):
    run = functools.partial(attempts.run, job.attempt, script=job.quantize_by_name)
    assert run(None, models("llama"), tmp_path / "stock").code == 0
    for kill, code, layers in ("layer:3", KILLED, 3), ("save", KILLED, 2), (None, 0, 0):
        ended = run(root, models("llama"), out, kill=kill)
        assert (ended.code, ended.reached.count("layer")) == (code, layers), ended
    assert_same_model(out, tmp_path / "stock")


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("options", "code"),
    [({"pipeline": "basic"}, 0), ({"pipeline": None, "sequential_targets_per_subgraph": 2}, 75)],
)
def test_deadline_allows_one_step_of_any_size(options, code, attempt, models, root, out, tmp_path):
    case, stock = "smoothquant-gptq", tmp_path / "stock"
    assert attempts.run(job.attempt, None, case, models("llama"), stock, **options).code == 0
    attempt(case, code, install={"deadline": 0.001}, **options)
    assert stepkeep.load(root).cursor == 1
    shutil.rmtree(out, ignore_errors=True)
    assert ("layer" in attempt(case, 0, **options).reached) == bool(code)
    assert_same_model(out, stock)


@pytest.mark.matrix
def test_interval_repeats_only_the_layers_since_the_last_commit(attempt, straight, root, out):
    attempt = functools.partial(attempt, "smoothquant-gptq", install={"interval": "step:3"})
    attempt(KILLED, kill="layer:6")
    assert stepkeep.load(root).cursor == 3
    attempt(KILLED, kill="layer:5")
    assert attempt(0).reached.count("layer") == 2
    assert_same_model(out, straight("smoothquant-gptq"))


@pytest.mark.s3
@pytest.mark.matrix
def test_unseeded_job_resumes_from_the_mirror_alone(attempt, root, url):
    attempt("gptq", 75, seed=None, kill="layer:2", by=signal.SIGTERM, install={"mirror": url})
    shutil.rmtree(root)
    assert attempt("gptq", 0, seed=None, install={"mirror": url}).reached.count("layer") == 2


RANK_CASES = ["gptq", "awq", "smoothquant-gptq", "fp8-static", "nvfp4", "autoround", "moe-gptq"]
RANK_CASES += ["disk-gptq", "layerwise-gptq"]


@pytest.mark.parametrize("case", mostly_in_matrix(RANK_CASES, ["gptq"]))
def test_ranks_resume_together_and_store_the_weights_once(case, models, root, out, tmp_path):
    source = models(job.source_of(case))

    def ranks(root, out, kill=None, by=signal.SIGKILL):
        meeting = tmp_path / uuid.uuid4().hex

        def rank(number):
            keywords = {"ranks": (number, meeting), "kill": kill if number else None, "by": by}
            return attempts.run(job.attempt, root, case, source, out, **keywords)

        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(rank, range(2)))

    assert [rank.code for rank in ranks(None, tmp_path / "stock")] == [0, 0]
    assert (ended := ranks(root, out, kill="layer:3"))[1].code == KILLED, ended
    left = len(stepkeep.load(root / "rank-0").steps) - 2
    if case == "smoothquant-gptq":
        assert (ended := ranks(root, out, kill="pass:2"))[1].code == KILLED, ended
        assert [rank.code for rank in ranks(root, out, "layer", signal.SIGTERM)] == [75, 75]
        left = 3
    for rank in (ended := ranks(root, out)):
        assert (rank.code, rank.reached.count("layer")) == (0, left), ended
    assert_same_model(out, tmp_path / "stock")
    # As after a crash in the save.
    shutil.rmtree(out)
    for rank in (ended := ranks(root, out)):
        assert (rank.code, rank.reached.count("layer")) == (0, 0), ended
    assert_same_model(out, tmp_path / "stock")
    names = stepkeep.load(root / "rank-1").artifacts
    assert all(name.startswith(("schemes/", "carries/", "grids/")) for name in names)
    # Each rank keeps its activations of two steps. AutoRound has a second set of them, which is
    # float32 on a CPU that lacks bfloat16.
    assert stored_bytes(root / "rank-1") < (17 if case == "autoround" else 10) * WEIGHT_BYTES
    if case == "gptq":
        assert stored_bytes(root / "rank-0") > 21 * WEIGHT_BYTES


@pytest.mark.matrix
@pytest.mark.parametrize("ranks", [1, 2])
def test_launcher_resumes_a_script_that_is_not_edited(ranks, models, root, out, tmp_path):
    python = [sys.executable]
    if ranks > 1:
        python += ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
        python += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    launcher = ["-m", "stepkeep.llmcompressor", "--background=False", root]

    def run(*words):
        return subprocess.run([*python, *map(str, words)], capture_output=True, text=True)

    script = [job.__file__, "gptq", models("llama")]
    assert (stock := run(*script, tmp_path / "stock")).returncode == 0, stock.stderr
    assert run(*launcher, *script, out, "layer:3").returncode != 0
    assert stepkeep.load(root / "rank-0" if ranks > 1 else root).cursor == 2
    assert (ours := run(*launcher, *script, out)).returncode == 0, ours.stderr
    assert_same_model(out, tmp_path / "stock")


class OwnGPTQ(job.GPTQModifier):
    pass


@Observer.register("observer_of_a_test")
class OwnObserver(MemorylessMinMaxObserver):
    pass


@pytest.fixture
def installed(root):
    stepkeep.llmcompressor.install(root)
    yield
    stepkeep.llmcompressor.uninstall()


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"recipe": [job.QuIPModifier(), job.gptq()]}, "the modifier QuIPModifier"),
        ({"recipe": OwnGPTQ(scheme="W4A16")}, "the modifier OwnGPTQ"),
        ({"recipe": job.gptq(weight_observer="observer_of_a_test")}, "'observer_of_a_test'"),
        ({"layerwise_decompression": True}, "the option layerwise_decompression"),
    ],
)
def test_unknown_thing_is_refused_before_any_work(changes, named, installed, models, root, out):
    with pytest.raises(stepkeep.Invalid, match=f"{named}.*allow_unknown=True"):
        job.quantize("gptq", models("llama"), out, **changes)
    assert not (root / "CURRENT").exists()


def test_moved_seam_is_refused_at_install(root, monkeypatch):
    stock = Oneshot.apply_recipe_modifiers
    monkeypatch.delattr(pipeline, "subgraph_offload_modules")
    with pytest.raises(stepkeep.Error, match=r"subgraph_offload_modules is missing.*0\.15\.0"):
        stepkeep.llmcompressor.install(root)
    assert Oneshot.apply_recipe_modifiers is stock
    assert not root.exists()


def test_job_and_uninstall_leave_the_host_as_it_was(models, root, out):
    def host():
        owners = (pipeline, pipeline.SequentialPipeline, pipeline.LifecycleCallbacks, Oneshot)
        return [{k: v for k, v in vars(owner).items() if "registry" not in k} for owner in owners]

    stock = host()
    for _ in range(2):
        stepkeep.llmcompressor.install(root)
    try:
        with torch.random.fork_rng(devices=[]):
            job.quantize("fp8-static", models("llama"), out)
    finally:
        stepkeep.llmcompressor.uninstall()
    assert stepkeep.load(root).finished
    assert host() == stock
