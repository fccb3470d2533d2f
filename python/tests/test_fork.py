"""Forks of a loop's root, their replay, and what they say of their history."""

import json
import shutil
from pathlib import Path

import pytest
import release_jobs
import stepkeep
import torch
from fixture_jobs import NAMES, build, first_format
from torch import nn
from tracking import picture

FIXTURES = Path(__file__).parents[2] / "fixtures"
DIGEST = "71286b75f8472ef1bbbe6a36a1d5e5d62de06064143d7387aa9c63aaabbba6a2"
LAYERS = [f"layers.{number}" for number in range(6)]


class Interrupted(Exception):
    pass


def new_model(seed=0):
    torch.manual_seed(seed)
    layers = nn.Sequential(*(nn.Linear(8, 8) for _ in LAYERS))
    return nn.ModuleDict({"layers": layers, "head": nn.Linear(8, 8)}).requires_grad_(False)


def job(root, damping=1, *, names=LAYERS, fail_at=None, model=None, careless=False, **keywords):
    """Returns the model, the last activations, and the steps that were quantized."""
    model, worked = model or new_model(), []
    keywords = {"replay": True, "background": False} | keywords
    with stepkeep.Run(root, names, {"gptq": {"damping": damping}}, **keywords) as run:
        run.track(model, strict=True)
        run.state.setdefault("hidden", torch.ones(2, 8))
        for step in run:
            if step.index == fail_at:
                raise Interrupted
            if careless or not step.reused:
                step.module.weight += run.state["hidden"].mean() * damping + 1
                worked.append(step.index)
            step.log(loss=step.module.weight.sum(), reused=step.reused)
            run.state["hidden"] = step.module(run.state["hidden"]).sin()
        return picture(model), run.state["hidden"].tolist(), worked


def digests(root):
    return {name: stored.digest for name, stored in stepkeep.load(root).artifacts.items()}


@pytest.fixture
def new(tmp_path):
    return tmp_path / "second"


@pytest.mark.parametrize("at", range(1, 7))
def test_fork_with_no_change_ends_as_its_parent(at, root, new, command):
    *parent, _ = job(root)
    before = stepkeep.fingerprint(root)
    assert stepkeep.fork(root, new, at=at) == stepkeep.Fork(cursor=at, replay=at < 5)
    assert stepkeep.fingerprint(root) == before
    assert job(new) == (*parent, list(range(at, 6)))
    command("diff", root, new)
    shutil.rmtree(root)
    assert job(new) == (*parent, [])


def test_allowed_change_holds_until_the_forks_first_step(root, new, command):
    job(root)
    made = command("fork", root, new, "--before", "layers.3", "--allow-change", "gptq.damping")
    assert (made["cursor"], made["last_step"], made["replay"]) == (3, "layers.2", True)
    with pytest.raises(Interrupted):
        job(new, 2, fail_at=2)
    assert stepkeep.load(new).cursor == 2
    with pytest.raises(Interrupted):
        job(new, 2, fail_at=4)
    with pytest.raises(stepkeep.Mismatch, match=r"gptq\.damping"):
        job(new, 3)
    assert job(new, 2)[2] == [4, 5]
    same = [digests(new)[name] == digest for name, digest in digests(root).items()]
    assert same == [True] * 3 + [False] * 3

    shown = command("show", new)
    assert (shown["fork"]["root"], shown["fork"]["cursor"]) == (str(root), 3)
    assert [(r["first"], r["last"], r["settings"], r["root"]) for r in shown["history"]] == [
        (0, 2, {"gptq.damping": "1"}, str(root)),
        (3, 5, {"gptq.damping": "2"}, None),
    ]


@pytest.mark.parametrize("keep_every", [None, 2])
def test_fork_has_the_newest_settings_and_shows_those_of_its_steps(keep_every, root, new, command):
    with pytest.raises(Interrupted):
        job(root, fail_at=3, keep_every=keep_every)
    job(root, 2, allow_changes="gptq", keep_every=keep_every)
    ranges = [(r["last"], r["settings"]) for r in command("show", root)["history"]]
    assert ranges == [(2, {"gptq.damping": "1"}), (5, {"gptq.damping": "2"})]
    stepkeep.fork(root, new, at="layers.1")
    (only,) = command("show", new)["history"]
    assert (only["last"], only["settings"]) == (1, {"gptq.damping": "1"})
    assert job(new, 2)[2] == [2, 3, 4, 5]


def test_no_layer_is_quantized_twice(root, new):
    job(root)
    stepkeep.fork(root, new, at=2)
    with pytest.raises(stepkeep.Mismatch, match="2 steps to replay"):
        job(new, replay=False)
    with pytest.raises(stepkeep.Invalid, match=r"reused step 'layers.0' changed layers.0.weight"):
        job(new, careless=True)
    with pytest.raises(stepkeep.Mismatch, match="not the model that the run began with"):
        job(new, model=new_model(1))
    assert job(new)[:2] == job(root)[:2]


def notes(root, extra, **keywords):
    with stepkeep.Run(root, 6, replay=True, **keywords) as run:
        for step in run:
            if not step.reused:
                run.artifacts[step.name] = b"result"
            extra(run, step)
            step.skip()


def test_replaced_artifact_is_refused_by_name_unless_its_bytes_are_retained(root, new, tmp_path):
    def replace(run, step):
        if step.index in (0, 3):
            run.artifacts["summary"] = bytes([step.index])

    notes(root, replace)
    with pytest.raises(stepkeep.NotFound, match=r'artifact "summary".* it can be at 4 to 6$'):
        stepkeep.fork(root, new, at=3)
    assert list(tmp_path.iterdir()) == [root]
    notes(kept := tmp_path / "kept", replace, keep_every=2)
    stepkeep.fork(kept, new, at=3)
    assert stepkeep.load(new).artifacts["summary"].read() == b"\0"
    with pytest.raises(stepkeep.Invalid, match=r'reused step changed .* artifact "summary"'):
        notes(new, lambda run, _: run.artifacts.update(summary=b"other"))


def test_cursor_at_which_deferred_work_was_open_is_refused(root, new):
    def defer(run, step):
        if step.index == 1:
            run.defer(type("Late", (), {"result": lambda _: run.artifacts.update(late=b"")})())

    notes(root, defer, interval=4)
    with pytest.raises(stepkeep.NotFound, match=r"no commit was made there.* at 1, 4 to 6$"):
        stepkeep.fork(root, new, at=3)


def test_adapter_replays(root, new):
    class Sums:
        def __init__(self):
            self.total, self.results = 0, {}

        def capture(self):
            return self.total, self.results

        def restore(self, total, artifacts):
            self.total, self.results = total, artifacts

        def replay(self, reused, artifacts):
            self.results = artifacts

    def add(root):
        with stepkeep.Run(root, 5, adapter=(sums := Sums()), replay=True) as run:
            for step in run:
                if not step.reused:
                    sums.results[step.name] = bytes([sums.total])
                sums.total += step.index
        return sums.total, digests(root)

    parent = add(root)
    stepkeep.fork(root, new, at=2)
    assert add(new) == parent


@pytest.mark.parametrize("lost", ["artifact", "states", "log"])
def test_damage_names_the_fork_that_saves_the_rest(lost, root, command):
    *parent, _ = job(root)
    listed = json.loads((root / "CURRENT").read_text())["stepkeep"]["generations"]
    paths = [root / "objects" / generation["manifest"]["digest"] for generation in listed]
    manifests = [json.loads(path.read_text()) for path in paths]
    files, kept = {
        "artifact": ([digests(root)["module/layers.3"]], 3),
        "states": ({manifest["continuation"]["digest"] for manifest in manifests}, 6),
        "log": ({part["digest"] for manifest in manifests for part in manifest["log"]}, 6),
    }[lost]
    for file in files:
        (root / "objects" / file).unlink()
    with pytest.raises(stepkeep.Corrupt) as refusal:
        job(root)
    advice = command("verify", root, code=1)["advice"]
    assert advice in str(refusal.value)
    words = advice.partition("stepkeep fork ")[2].split()
    assert command("fork", *words)["cursor"] == kept
    assert job(words[1]) == (*parent, list(range(kept, 6)))


def test_fork_and_its_parent_do_not_share_a_mirror(root, new, tmp_path, command):
    mirror, own = tmp_path / "mirror", tmp_path / "own"
    *parent, _ = job(root, mirror=mirror)
    stepkeep.fork(root, new, at=3)
    with pytest.raises(stepkeep.Mismatch, match="a fork needs a mirror of its own"):
        job(new, mirror=mirror)
    assert "fork" in command("pull", new, mirror, code=1)
    assert command("push", new, own)["cursor"] == 0
    shutil.rmtree(new)
    assert job(new, mirror=own) == (*parent, [3, 4, 5])
    with pytest.raises(stepkeep.Mismatch, match="a fork needs a mirror of its own"):
        job(root, mirror=own)


def test_live_root_is_forked_by_links(root, new):
    def fork(run, step):
        if step.index == 4:
            run.flush()
            stepkeep.fork(root, new, at=2)

    notes(root, fork)
    (object,) = {stored.digest for stored in stepkeep.load(new).artifacts.values()}
    assert (new / "objects" / object).samefile(root / "objects" / object)


@pytest.mark.parametrize(
    ("keywords", "says"),
    [
        ({"at": 7}, "only 6 are finished; it can be at 1 to 6"),
        ({"at": 0}, "would keep no step"),
        ({"before": "layers.0"}, "would keep no step"),
        ({"at": "layer 2"}, 'no step is named "layer 2"'),
        ({"at": -1}, "whole number"),
        ({}, "exactly one of at= and before="),
        ({"at": 2, "allow_changes": ["gptq."]}, "use a path like"),
        ({"at": 2, "new": "ckpt/inside"}, "lies in the root"),
        ({"at": 2, "new": "../{folder}/ckpt/inside"}, "lies in the root"),
        ({"at": 2, "new": "absent/../ckpt/inside"}, "does not exist"),
        ({"at": "\ud800"}, "a step's name"),
        ({"at": 2, "new": "."}, "exists already"),
    ],
)
def test_bad_fork_is_refused_and_leaves_nothing(keywords, says, root, tmp_path):
    job(root)
    before, keywords = stepkeep.fingerprint(root), dict(keywords)
    with pytest.raises(stepkeep.Error, match=says):
        new = keywords.pop("new", "second").format(folder=tmp_path.name)
        stepkeep.fork(root, tmp_path / new, **keywords)
    assert (list(tmp_path.iterdir()), stepkeep.fingerprint(root)) == ([root], before)


def test_plan_changes_only_after_its_finished_steps(root, tmp_path):
    job(root)
    longer = [*LAYERS, "head"]
    with pytest.raises(stepkeep.Mismatch, match="allow the path `plan`"):
        job(root, names=longer, allow_changes="*")
    for other in (["head", *LAYERS], LAYERS[:5]):
        with pytest.raises(stepkeep.Mismatch, match="finished steps cannot change"):
            job(root, names=other, allow_changes="plan")
    grown = job(root, names=longer, allow_changes="plan")
    assert grown == (*job(tmp_path / "straight", names=longer)[:2], [6])


def test_only_a_run_that_logs_or_is_a_fork_has_the_third_format(root, new, tmp_path):
    def version(root):
        return json.loads((root / "CURRENT").read_text())["stepkeep"]["version"]

    notes(root, lambda *_: None)
    notes(logged := tmp_path / "logged", lambda _, step: step.log(loss=1))
    stepkeep.fork(root, new, at=6)
    assert [version(each) for each in (root, logged, new)] == [1, 3, 3]


@pytest.mark.parametrize("value", ["1", None, [1], torch.ones(2), 10**400, 1j])
def test_what_is_no_number_is_not_logged(value, root):
    with pytest.raises(stepkeep.Invalid, match="logged loss must be a single number"):
        notes(root, lambda _, step: step.log(loss=value))


def test_released_root_is_forked_at_a_step_that_it_does_not_retain(root, new, command, caplog):
    def tracked(root):
        model = build()
        with stepkeep.Run(root, NAMES, rng=False, replay=True) as run:
            run.track(model, strict=True)
            for step in run:
                step.skip()
                if not step.reused:
                    with torch.no_grad():
                        first_format(model, step)
        return picture(model)

    shutil.copytree(FIXTURES / "v1-tracked", root)
    assert stepkeep.fork(root, new, at=1).replay
    assert "0.1.0 ran these steps" in caplog.text
    assert tracked(new) == tracked(new.with_name("straight"))
    assert [each["recorded"] for each in command("show", new)["history"]] == [False, True]


def test_released_root_is_forked_at_a_retained_step(root, new):
    shutil.copytree(FIXTURES / "release-0.1.0" / "values", root)
    stepkeep.fork(root, new, at=1)
    assert release_jobs.values(new) == (1, release_jobs.values(new.with_name("straight"))[1])


def test_third_format(root, command):
    assert stepkeep.fingerprint(FIXTURES / "v3-fork") == DIGEST, "never regenerate a fixture"
    shutil.copytree(FIXTURES / "v3-fork", root)
    assert [each["settings"] for each in command("show", root)["history"]] == [{"scale": "1"}]
    assert scaled(root, 2) == ([2, 3, 4], 0 + 1 + 2 + 6 + 8)
    assert [row["value"] for row in command("log", root)["numbers"]] == [0, 1, 2, 6, 8]


def scaled(root, scale, stop_at=None):
    """The job of the fixture, which is a fork at 3 that was stopped after replaying two steps."""
    ran = []
    with stepkeep.Run(root, 5, {"scale": scale}, replay=True, rng=False, watch=False) as run:
        for step in run:
            if not step.reused:
                run.artifacts[step.name] = bytes([step.index * scale])
                step.log(value=step.index * scale)
            value = run.artifacts[step.name]
            value = value.read() if isinstance(value, stepkeep.Stored) else value
            run.state["total"] = run.state.get("total", 0) + value[0]
            ran.append(step.index)
            if step.index + 1 == stop_at:
                run.request_stop()
        return ran, run.state["total"]
