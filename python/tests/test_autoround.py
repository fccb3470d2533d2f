"""The real auto-round on stepkeep, against stock auto-round run straight."""

import functools

import autoround_job as job
import pytest
import stepkeep
from plugin_jobs import KILLED, Attempts, tiny_model

attempts = Attempts("autoround_job")

MODELS = {
    "llama": {},
    "wide": {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64},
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
IN_CI = [("auto_round", True), ("auto_round", False), ("nvfp4", True), ("lm-head", True)]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return functools.cache(lambda name: tiny_model(tmp_path_factory.mktemp(name), **MODELS[name]))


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
