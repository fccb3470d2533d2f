"""What the plug-ins share, with a small host of our own."""

import hashlib
import importlib.metadata
import os
import random
import subprocess
import sys
import textwrap
import time

import numpy
import pytest
import stepkeep
import torch
import transformers
from huggingface_hub import constants
from plugin_jobs import tiny_model
from stepkeep._plugin import Host, Jobs, data_digest, jobs, loaded_identity, weights_identity

HOST = Host("pytest", works=importlib.metadata.version("pytest"))


class Loop:
    @staticmethod
    def run(model):
        return "stock"


@pytest.fixture(autouse=True)
def own_generators():
    with torch.random.fork_rng(devices=[]):
        yield


def new_process(root, seed=None, **keywords):
    jobs._awaiting_job.clear()
    random.seed(seed)
    numpy.random.seed(seed)
    torch.seed() if seed is None else torch.manual_seed(seed)
    return Jobs(HOST, root, **keywords)


def draws():
    return random.random(), numpy.random.rand(), torch.rand(()).item()


def work(of, identity, then=None):
    """Runs a job of two steps, and returns where it began."""
    with of.run(2, identity) as run:
        began = run.cursor
        for step in run:
            step.skip()
            if then is not None:
                then(run)
    return began


def fail_in_second_step(run):
    if run.cursor:
        raise MemoryError


def test_patch_is_replaced_and_undone():
    seam = f"{__name__}:Loop.run"
    for text in ("first", "second"):
        HOST.patch({seam: staticmethod(lambda model, text=text: text)})
    assert (Loop().run(0), HOST.find(seam, takes=["model"])(0)) == ("second", "stock")
    HOST.unpatch()
    assert Loop().run(0) == "stock"


def test_host_that_differs_is_refused_with_the_version_that_works(root):
    works = f"pytest {HOST.works} is known to work"
    with pytest.raises(stepkeep.Error, match=f"Loop.walk is missing.*{works}"):
        HOST.find(f"{__name__}:Loop.walk")
    with pytest.raises(stepkeep.Error, match=f"does not take data.*{works}"):
        HOST.find(f"{__name__}:Loop.run", takes=["model", "data"])
    with pytest.raises(stepkeep.Error, match=r"is untested.*allow_unknown.*pytest 1\.0\.0"):
        Jobs(Host("pytest", works="1.0.0"), root)
    assert not root.exists()
    Jobs(Host("pytest", works="1.0.0"), root, allow_unknown=True).refuse_unknown(["anything"])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"device_chek": "any"}, "did you mean 'device_check'"),
        ({"steps": 3}, r"does not take \['steps'\]"),
        ({"interval": "often"}, "often"),
        ({"allow_unknown": "yes"}, "must be True or False"),
        ({"root": "s3://bucket/job"}, "mirror"),
    ],
)
def test_bad_keyword_is_refused_at_install(keywords, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(stepkeep.Invalid, match=message):
        Jobs(HOST, **{"root": "ckpt"} | keywords)
    assert not os.listdir()


def test_unseeded_script_draws_what_its_first_attempt_drew(root, tmp_path):
    first, again, other = [new_process(r) and draws() for r in (root, root, tmp_path / "other")]
    assert first == again
    assert not set(first) & set(other)


def test_changed_seed_is_kept_before_the_first_commit_and_refused_after_it(root):
    new_process(root, seed=1)
    started = new_process(root, seed=2)
    assert random.random() == random.Random(2).random()
    work(started, {})
    with pytest.raises(stepkeep.Mismatch) as refused:
        work(new_process(root, seed=1), {})
    assert list(refused.value.differences) == ["seed"]


@pytest.mark.parametrize("generator", [random, numpy.random], ids=["random", "numpy"])
def test_changed_seed_of_one_generator_is_kept(generator, root):
    for seed in (1, 0, 42, 2**32 - 1):
        generator.seed(seed)
        expected = generator.random()
        generator.seed(seed)
        jobs._awaiting_job.clear()
        Jobs(HOST, root)
        assert generator.random() == expected


def test_job_repeats_torchs_draws_alone(root):
    def first_draws(earlier):
        script = new_process(root)
        for _ in range(earlier):
            draws()
        script.repeat_torch_draws({})
        return draws()

    assert [a == b for a, b in zip(*map(first_draws, (0, 3)), strict=True)] == [False, False, True]


def test_second_install_keeps_a_seed_that_came_after_the_first(root):
    new_process(root)
    random.seed(3)
    Jobs(HOST, root)
    assert random.random() == random.Random(3).random()


def test_each_job_has_a_root_and_keeps_it_after_an_error(root, command):
    script = new_process(root, background=False)
    work(script, {"bits": 4})
    with pytest.raises(MemoryError):
        work(script, {"bits": 8}, fail_in_second_step)
    assert work(script, {"bits": 8}) == 1
    with pytest.raises(MemoryError):
        work(script, {"bits": 2}, fail_in_second_step)
    work(script, {"bits": 3})
    roots = [root, *(root / f"job-{number}" for number in (2, 3, 4))]
    assert [stepkeep.load(each).identity["bits"] for each in roots] == [4, 8, 2, 3]
    assert [command("status", each)["cursor"] for each in roots] == [2, 2, 1, 2]

    script = new_process(root)
    with pytest.raises(stepkeep.Mismatch, match=r"(?s)bits.*the next one has .*job-2"):
        work(script, {"bits": 5})
    assert [work(script, {"bits": bits}) for bits in (4, 8, 2)] == [2, 2, 1]


def test_script_that_swallows_a_stop_starts_no_other_job(root):
    script = new_process(root)
    for bits in (4, 8, 2):
        with pytest.raises(stepkeep.Stopped):
            work(script, {"bits": bits}, stepkeep.Run.request_stop)
    assert not (root / "job-2").exists()
    assert work(script, {"bits": 4}) == 1


def test_data_digest_tells_values_apart():
    large = torch.zeros(5 << 20)
    other = large.clone()
    other[-1] = 1
    values = [[1, 2], [[1], 2], [[1, 2]], ["1", 2], {1: 2}, [1.0, 2], b"12", "12", None, [], {}]
    values += [torch.tensor([1, 2]), torch.tensor([[1, 2]]), numpy.array([1, 2]), large, other]
    values += [torch.zeros(0), torch.tensor(1), torch.ones(2, dtype=torch.bfloat16)]
    assert len({data_digest(value) for value in values}) == len(values)
    assert data_digest(large) == data_digest(large.clone())
    with pytest.raises(stepkeep.Invalid, match="holds a object"):
        data_digest([{"row": object()}])


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return [tiny_model(tmp_path_factory.mktemp("model"), layers=1, seed=seed) for seed in (0, 1)]


def load(folder, name=None):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model.config.name_or_path = str(folder) if name is None else name
    return model


def test_weights_in_a_folder_and_in_memory_are_hashed(folders):
    on_disk = [weights_identity(load(folder)) for folder in (*folders, folders[0])]
    assert on_disk[0] == on_disk[2] != on_disk[1]
    model = load(folders[0], name="")
    before = weights_identity(model)
    assert before == weights_identity(load(folders[0], name=""))
    model.model.layers[0].mlp.up_proj.weight.data[0, 1] = 7
    assert weights_identity(model) != before


def test_changes_after_loading_have_names(folders):
    model = load(folders[0])
    before = loaded_identity(model)
    assert before == loaded_identity(load(folders[0], name="moved"))
    model.model.rotary_emb.inv_freq /= 2
    model.model.layers[0].self_attn.scaling = 1.0
    model.config.rms_norm_eps = 0.1
    after = loaded_identity(model)
    changed = {
        name for part in after for name in after[part] if after[part][name] != before[part][name]
    }
    assert changed == {"inv_freq", "scaling", "rms_norm_eps"}


def test_hubs_digests_stand_for_downloaded_files(folders, tmp_path, monkeypatch):
    def cache(revision, folder):
        data = (folder / "model.safetensors").read_bytes()
        digest, repository = hashlib.sha256(data).hexdigest(), tmp_path / "models--org--tiny"
        for name in ("blobs", f"snapshots/{revision}"):
            (repository / name).mkdir(parents=True, exist_ok=True)
        (repository / "blobs" / digest).write_bytes(data)
        (repository / f"snapshots/{revision}/model.safetensors").symlink_to(f"../../blobs/{digest}")
        return digest, data

    hashed, fingerprint = [], stepkeep.fingerprint
    monkeypatch.setattr(stepkeep, "fingerprint", lambda file: hashed.append(1) or fingerprint(file))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    model, in_memory = load(folders[0], "org/tiny"), weights_identity(load(folders[0], ""))
    digest, data = cache("first", folders[0])
    cached = weights_identity(model)
    cache("new-readme", folders[0])
    assert weights_identity(model) == cached != in_memory
    cache("new-weights", folders[1])
    assert weights_identity(model) == in_memory

    notes = tmp_path / "own/.cache/huggingface/download"
    notes.mkdir(parents=True)
    (tmp_path / "own/model.safetensors").write_bytes(data)
    (notes / "model.safetensors.metadata").write_text(f"first\n{digest}\n{time.time()}\n")
    model.config.name_or_path = str(tmp_path / "own")
    assert (weights_identity(model), hashed) == (cached, [])
    time.sleep(0.05)
    (tmp_path / "own/model.safetensors").write_bytes(data[:-1] + b"x")
    assert (weights_identity(model) != cached, hashed) == (True, [1])


@pytest.fixture
def launch(tmp_path):
    files = {
        "plugin.py": """
            from stepkeep._plugin import launch
            def install(root, **keywords):
                print("installed", root, keywords)
            if __name__ == "__main__":
                launch("plugin", "host", host_command="scripts.job")
            """,
        "host.py": "import os; print('host saw', os.environ.get('SET_BY_SCRIPT'))",
        "scripts/sibling.py": "",
        "scripts/idle.py": "import sibling",
        "scripts/job.py": """
            import importlib.util, os, sys
            importlib.util.find_spec("host")
            os.environ["SET_BY_SCRIPT"] = "yes"
            import host
            print(__name__, sys.argv[1:])
            sys.exit(3)
            """,
    }
    (tmp_path / "scripts").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(textwrap.dedent(text))

    def run(*words):
        variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
        command = [sys.executable, "-m", "plugin", *words]
        return subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)

    return run


@pytest.mark.parametrize("program", [["scripts/job.py"], ["-m", "scripts.job"], []])
def test_launcher_installs_when_the_script_imports_the_host(program, launch, root):
    options = ["--keep-last", "3", "--allow-unknown", "--interval=time:10m"]
    ran = launch(*options, "ckpt", *program, "--keep-last", "-h")
    assert ran.returncode == 3, ran
    assert ran.stdout.splitlines() == [
        "host saw yes",
        f"installed {root} {dict(keep_last=3, allow_unknown=True, interval='time:10m')}",
        "__main__ ['--keep-last', '-h']",
    ]


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        (["ckpt"], 2, "give a script"),
        (["ckpt", "missing.py"], 2, "there is no script missing.py"),
        (["ckpt", "-m", "missing.job"], 2, "there is no module 'missing'"),
        (["--keep-last=many", "ckpt", "scripts/job.py"], 2, "keep_last must be a whole number"),
        (["ckpt", "scripts/idle.py"], 0, "never imported host"),
    ],
)
def test_launcher_names_what_is_wrong(words, code, message, launch):
    ran = launch(*words)
    assert (ran.returncode, message in ran.stderr) == (code, True), ran


def test_importing_stepkeep_and_a_plugin_imports_no_quantizer(start):
    code = "stepkeep.llmcompressor.install; print({'torch', 'llmcompressor'} & sys.modules.keys())"
    assert start(code).communicate() == ("set()\n", "")


def test_job_says_where_it_is_saved_and_that_it_resumed(root, capfd):
    with pytest.raises(ZeroDivisionError):
        work(new_process(root, background=False), {}, lambda run: 1 / (1 - run.cursor))
    assert capfd.readouterr().err == f"stepkeep: keeping checkpoints in {root}\n"
    events = []
    work(new_process(root, on_event=events.append), {})
    assert capfd.readouterr().err.endswith("\nstepkeep: resumed after 1 of 2 steps\n")
    assert "checkpoint_committed" in [event.name for event in events]
