"""When an adapter hears of a commit, and what its captures mean."""

import os
import resource
import threading

import numpy as np
import pytest
import stepkeep


class Deaf:
    def __init__(self):
        self.state, self.artifacts = b"", {}

    def capture(self):
        return self.state, self.artifacts

    def restore(self, state, artifacts):
        self.state, self.artifacts = state, artifacts


class Replacing(Deaf):
    def committed(self, artifacts):
        self.artifacts = artifacts


class Updating(Deaf):
    def committed(self, artifacts):
        self.artifacts.update(artifacts)


class Late(Deaf):
    takes_committed_late = True

    def committed(self, artifacts):
        pass


@pytest.fixture
def fill_disk():
    """Makes large writes fail, or work again."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    yield lambda full: resource.setrlimit(
        resource.RLIMIT_FSIZE, (1 << 20, before[1]) if full else before
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("interval", ["step:1", "step:2"])
@pytest.mark.parametrize("kind", [Deaf, Replacing, Updating, Late])
def test_root_ends_with_the_adapters_map_although_a_commit_fails(root, fill_disk, kind, interval):
    job = kind()
    with stepkeep.Run(root, 7, adapter=job, interval=interval, on_commit_error="continue") as run:
        for step in run:
            run.flush()
            fill_disk(step.index == 3)
            job.state = os.urandom(2 << 20)
            job.artifacts.pop(f"passing.{step.index - 1}", None)
            for name in (step.name, "latest", f"passing.{step.index}"):
                job.artifacts[name] = step.name.encode()
    stored = {name: a.read().decode() for name, a in stepkeep.load(root).artifacts.items()}
    assert stored == {str(n): str(n) for n in range(7)} | {"latest": "6", "passing.6": "6"}


@pytest.mark.parametrize("kind", [Deaf, Late])
def test_adapter_that_needs_no_handles_at_once_commits_in_the_background(root, kind):
    went_on, heard = threading.Event(), []

    def on_event(event):
        if event.name == "checkpoint_committed":
            heard.append(went_on.wait(20))

    with stepkeep.Run(root, 2, adapter=kind(), on_event=on_event) as run:
        for step in run:
            if step.index == 1:
                went_on.set()
    assert heard == [True, True]


@pytest.mark.parametrize(("tried", "refused_at"), [(True, 0), (False, 4)])
def test_state_that_cannot_be_saved_fails_at_the_first_boundary(root, tried, refused_at):
    job, ran = Deaf(), []
    job.state, job.allows_trial_capture = object(), tried
    run = stepkeep.Run(root, 9, adapter=job, interval="step:5")
    with pytest.raises(stepkeep.Invalid, match="object"), run:
        ran.extend(step.index for step in run)
    assert ran[-1] == refused_at


def test_artifact_that_cannot_be_stored_fails_before_a_commit_is_due(root):
    job = Deaf()
    job.artifacts["a"] = {"__metadata__": np.ones(1)}
    with stepkeep.Run(root, 9, adapter=job, interval="step:5") as run:
        run.start()
        with pytest.raises(stepkeep.Invalid, match="reserves"):
            run.boundary(0)


def test_bytes_that_only_the_first_trial_capture_gives_replace_an_old_handle(root):
    class GivesOnce(Replacing):
        new = ()

        def capture(self):
            new, self.new = dict(self.new), ()
            return self.state, {**self.artifacts, **new}

    with stepkeep.Run(root, 4, adapter=(job := GivesOnce()), interval="step:4") as run:
        job.new = {"a": b"old"}
        run.start()
        run.request_stop()
        with pytest.raises(stepkeep.Stopped):
            run.boundary(0)
    with stepkeep.Run(root, 4, adapter=(job := GivesOnce()), interval="step:4") as run:
        for step in run:
            if step.index == 1:
                job.new = {"a": b"new"}
    assert stepkeep.load(root).artifacts["a"].read() == b"new"


@pytest.mark.parametrize("interval", ["step:1", "step:2", "step:9"])
def test_capture_that_gives_up_what_it_lists_loses_nothing_to_the_trial(root, interval):
    class Draining(Replacing):
        new = ()

        def capture(self):
            new, self.new = dict(self.new), ()
            return {"names": [*self.artifacts, *new]}, {**self.artifacts, **new}

    with stepkeep.Run(root, 4, adapter=(job := Draining()), interval=interval) as run:
        for step in run:
            job.new = {**dict(job.new), step.name: b"done"}
    saved = stepkeep.load(root)
    assert sorted(saved.state["names"]) == sorted(saved.artifacts) == ["0", "1", "2", "3"]


def test_mapping_that_makes_its_artifacts_one_by_one_has_each_saved(root):
    class Refilling(dict):
        def items(self):
            scratch = {}
            for number, name in enumerate(self):
                scratch["w"] = np.full(2, number)
                yield name, scratch

    job = Deaf()
    job.artifacts = Refilling.fromkeys("abc", b"not this")
    with stepkeep.Run(root, 1, adapter=job) as run:
        run.start()
        run.boundary(0)
    saved = stepkeep.load(root).artifacts
    assert [saved[name].tensors(framework="numpy")["w"][0] for name in "abc"] == [0, 1, 2]
