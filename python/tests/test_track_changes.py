"""`run.track_changes`: steps with no module of their own, loaded when the program is ready."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import stepkeep
import torch
import torch.distributed as dist
from compressed_tensors.offload import offload_module, update_offload_parameter
from plugin_jobs import Attempts
from stepkeep._tracking.detection import fingerprints
from torch import nn
from tracking import Killed, blocks, picture, rounded

STEPS = ["scale 0", "scale 1", "scale 2", "round 0", "round 1", "round 2"]
attempts = Attempts()


@pytest.fixture(autouse=True)
def large_tensors(monkeypatch):
    """As in a real model, where no weight is small enough to be hashed whole at every boundary."""
    monkeypatch.setattr(fingerprints, "WHOLE_BYTES", 0)


def two_passes(root, model, kill_in=None, **keywords):
    """Each pass adds parameters that hold garbage, as llm-compressor's modifiers do."""
    with contextlib.suppress(Killed), stepkeep.Run(root, STEPS, **keywords) as run, torch.no_grad():
        tracker = run.track_changes(model, replicated="group" in keywords)
        cursor = run.start()
        for first, name in ((0, "scale"), (3, "zero")):
            for block in model:
                block[1].register_parameter(name, nn.Parameter(torch.full((4,), cursor + 0.5)))
            tracker.load(first + 3)
            for position in range(max(first, cursor), first + 3):
                linear = model[position % 3][1]
                tracker.compare([f"{position % 3}.1"])
                getattr(linear, name).copy_(linear.weight[0, :4])
                if name == "zero":
                    linear.weight.data = rounded(linear.weight).to(torch.float8_e4m3fn)
                    del linear.bias
                if position == kill_in:
                    raise Killed
                run.boundary(position)
    return model


def one_step(root, model, work, compared=("0.1",)):
    with stepkeep.Run(root, ["only"]) as run, torch.no_grad():
        tracker = run.track_changes(model)
        tracker.load()
        for _ in run:
            tracker.compare(compared)
            work(model)
    return model


def saved_paths(command, root, tmp_path):
    command("export", root, "--out", tmp_path / "export")
    return list(json.loads((tmp_path / "export/__stepkeep__/0.json").read_text())["entries"])


def test_resume_loads_pass_by_pass(tmp_path):
    straight = picture(two_passes(tmp_path / "straight", blocks()))
    for kill_in in (*range(1, len(STEPS)), None, None):
        resumed = two_passes(tmp_path / "killed", blocks(), kill_in)
        assert kill_in or picture(resumed) == straight


@pytest.mark.parametrize("place", ["plain", "cpu", "disk"])
def test_one_element_written_behind_torchs_back_is_found(place, root, tmp_path, command):
    def build():
        model = blocks(width=256)
        for block in model if place != "plain" else ():
            folder = {"offload_dir": tmp_path} if place == "disk" else {}
            offload_module(block[1], "cpu", place, **folder)
        return model

    def work(model):
        weight = model[0][1].weight
        weight.data[0, 1] = 7
        if place == "disk":
            update_offload_parameter(model[0][1], "weight", weight)
        # Written again, with the bytes that it had.
        update_offload_parameter(model[1][1], "weight", model[1][1].weight.clone())

    one_step(root, build(), work, ["0.1", "1.1"])
    assert saved_paths(command, root, tmp_path) == ["0.1.weight"]
    assert one_step(root, build(), work)[0][1].weight[0, 1] == 7


def test_change_outside_the_compared_modules_is_saved(root):
    def work(model):
        model[2][1].weight[0, 1] = 7
        model[1][0].weight.data *= 2

    straight = picture(one_step(root, blocks(width=256), work))
    assert (
        picture(one_step(root, blocks(width=256), work)) == straight != picture(blocks(width=256))
    )


@pytest.mark.parametrize("compared", [["0.1"], []])
def test_new_parameter_whose_garbage_was_right_is_saved(compared, root):
    def resumed(garbage):
        model = blocks()
        with stepkeep.Run(root, 1) as run, torch.no_grad():
            tracker = run.track_changes(model)
            model[0][1].scale = nn.Parameter(torch.full((4,), garbage))
            tracker.load()
            for _ in run:
                tracker.compare(compared)
                model[0][1].scale.fill_(1.0)
        return model[0][1].scale.tolist()

    assert resumed(1.0) == resumed(9.0) == [1.0] * 4


def test_another_model_is_refused(root):
    two_passes(root, blocks(), kill_in=2)
    with pytest.raises(stepkeep.Mismatch, match=r"not the model.*0\.1\.weight"):
        two_passes(root, blocks(seed=1))


@pytest.mark.parametrize("kill_in", [2, None])
def test_finished_steps_must_be_loaded(kill_in, root):
    two_passes(root, blocks(), kill_in)
    refused = pytest.raises(stepkeep.Invalid, match="lacks the finished step 'scale 0'")
    with refused, stepkeep.Run(root, STEPS) as run:
        run.track_changes(blocks())
        for step in run:
            step.skip()
    assert stepkeep.load(root).cursor == (kill_in or len(STEPS))


def test_root_needs_the_tracking_that_began_it(tmp_path):
    ways = {
        "track": lambda run: run.track(blocks()),
        "track_changes": lambda run: run.track_changes(blocks()).load(),
    }
    for first, second in (ways, reversed(ways)):
        with stepkeep.Run(tmp_path / first, ["0"]) as run:
            ways[first](run)
            for step in run:
                step.skip()
        refused = pytest.raises(stepkeep.Mismatch, match=rf"without run\.{second}\b")
        with refused, stepkeep.Run(tmp_path / first, ["0"]) as run:
            ways[second](run)


def test_replaced_module_is_refused(root):
    with pytest.raises(stepkeep.Invalid, match=r"changed 0\.1 from a .*Linear to a .*Identity"):
        one_step(root, blocks(), lambda model: model[0].__setitem__(1, nn.Identity()))


def test_misuse_is_named(root):
    with stepkeep.Run(root) as run:
        with pytest.raises(stepkeep.Invalid, match="needs a run with a group"):
            run.track_changes(blocks(), replicated=True)
        tracker = run.track_changes(blocks())
        with pytest.raises(stepkeep.Invalid, match="no steps yet"):
            tracker.load()
        run.start(1)
        with pytest.raises(stepkeep.Invalid, match="once"):
            run.track(blocks())
        with pytest.raises(stepkeep.Invalid, match=r"'0\.9' names no submodule"):
            tracker.compare(["0.9"])
        with pytest.raises(stepkeep.Invalid, match="several names"):
            tracker.compare("0.1")
        run.boundary(0)


def one_rank(rank, folder, kill_in):
    dist.init_process_group("gloo", f"file://{folder}/meet-{kill_in}", rank=rank, world_size=2)
    keywords = {"group": dist.group.WORLD, "background": False}
    model = two_passes(folder / "ckpt", blocks(width=256), kill_in, **keywords)
    if kill_in is None:
        assert picture(model) == picture(two_passes(folder / f"alone-{rank}", blocks(width=256)))


def test_replicated_model_is_stored_once_and_loaded_by_every_rank(root, tmp_path):
    for kill_in in (5, None):
        with ThreadPoolExecutor(2) as pool:
            ranks = [pool.submit(attempts.run, one_rank, r, tmp_path, kill_in) for r in range(2)]
        assert [rank.result().code for rank in ranks] == [0, 0], [rank.result() for rank in ranks]
    first, second = (
        sum(file.stat().st_size for file in (root / rank / "objects").iterdir())
        for rank in ("rank-0", "rank-1")
    )
    assert first - second > 3 * 256 * 256
