"""Large values are read straight into their own memory, and only when they are asked for."""

import shutil
import subprocess

import numpy as np
import pytest
import stepkeep
import torch

MIB = 1 << 20
LOCAL_DISKS = ("ext2/ext3", "xfs", "btrfs", "overlayfs")
PEAK = """
    import numpy as np
    def peak():
        return int(next(l for l in open("/proc/self/status") if "VmHWM" in l).split()[1]) >> 10
    before = peak()
"""


def save(root, state, artifacts=()):
    with stepkeep.Run(root, 1, rng=False) as run:
        for _ in run:
            run.state.update(state)
            run.artifacts.update(artifacts)


@pytest.fixture
def extra_mib(start, root):
    def measure(code):
        process = start(f"{PEAK}    {code}\n    print(peak() - before)", root)
        output, errors = process.communicate()
        assert process.returncode == 0, errors
        return int(output.split()[-1])

    return measure


@pytest.mark.parametrize("make", [bytes, lambda size: np.ones(size, "u1")])
def test_resume_needs_the_size_of_the_state_and_load_next_to_nothing(root, extra_mib, make):
    save(root, {"x": make(128 * MIB)})
    assert 120 < extra_mib("with stepkeep.Run(sys.argv[1], 1, rng=False) as run: run.start()") < 170
    assert 120 < extra_mib("stepkeep.load(sys.argv[1]).state") < 170
    export = "stepkeep._native.command(['stepkeep', 'export', sys.argv[1], '--out', 'out'])"
    assert extra_mib(f"assert {export} == 0") < 40
    if subprocess.getoutput(f"stat -f -c %T {root}") in LOCAL_DISKS:
        assert extra_mib("stepkeep.load(sys.argv[1]).cursor") < 40


def test_tensors_of_an_artifact_need_their_own_size(root, extra_mib):
    save(root, {}, {"a": {"w": np.ones(128 * MIB, "u1"), "b": np.ones(3)}})
    assert 120 < extra_mib("stepkeep.load(sys.argv[1]).artifacts['a'].tensors('numpy')") < 170


def test_large_values_come_back_as_small_ones_do(resumed):
    state = {
        "transposed": torch.rand(600, 500).t(),
        "parameter": torch.nn.Parameter(torch.rand(600, 500).bfloat16()),
        "fortran": np.asfortranarray(np.random.rand(600, 500)),
        "big-endian": np.random.rand(600, 500).astype(">f8"),
        "bytes": np.random.bytes(MIB),
    }
    state["again"] = state["transposed"]
    with torch.inference_mode():
        back = resumed(state)
    for name, value in state.items():
        assert type(back[name]) is type(value) and np.all(np.asarray(back[name] == value))
    assert back["again"] is back["transposed"] and back["again"].stride() == (1, 500)
    assert back["fortran"].flags.f_contiguous and back["fortran"].flags.owndata
    back["transposed"].untyped_storage().resize_(0)
    assert not back["parameter"].is_inference()


def test_artifact_with_large_and_small_tensors_is_read_and_its_damage_found(root):
    tensors = {f"t{size}": torch.rand(size) for size in (0, 3, 70_000, 300_001, 700_000)}
    save(root, {}, {"a": tensors})
    stored = stepkeep.load(root).artifacts["a"]
    assert all(torch.equal(back, tensors[name]) for name, back in stored.tensors().items())
    assert list(stored.tensors("numpy")) == sorted(tensors)
    path, whole = stored.path(), stored.read()
    path.chmod(0o644)
    for position in (0, 20, whole.index(b"t3") + 1, len(whole) - 1):
        path.write_bytes(whole[:position] + bytes([whole[position] ^ 4]) + whole[position + 1 :])
        with pytest.raises(stepkeep.Corrupt):
            stored.tensors()


def test_loaded_state_outlives_its_root(root):
    save(root, {"x": torch.arange(MIB)})
    snapshot = stepkeep.load(root)
    shutil.rmtree(root)
    assert torch.equal(snapshot.state["x"], torch.arange(MIB))


@pytest.mark.parametrize("size", [8 * MIB, 100])
def test_loaded_state_is_never_given_with_damage_that_came_later(root, size):
    save(root, {"x": torch.arange(MIB)})
    snapshot = stepkeep.load(root)
    largest = max((root / "objects").iterdir(), key=lambda path: path.stat().st_size)
    largest.chmod(0o644)
    largest.write_bytes(bytes(size))
    try:
        # Where the file system cannot keep a file, `load` has read it already.
        assert torch.equal(snapshot.state["x"], torch.arange(MIB))
    except (stepkeep.Corrupt, stepkeep.StorageError) as error:
        assert largest.name in str(error)


@pytest.mark.parametrize("size", [3, MIB])
def test_state_that_cannot_go_to_its_device_says_so_each_time(root, size):
    save(root, {"x": torch.ones(size)})
    snapshot = stepkeep.load(root, "cuda:99")
    for _ in range(2):
        with pytest.raises(stepkeep.Error, match="cannot restore a tensor to cuda:99"):
            _ = snapshot.state
