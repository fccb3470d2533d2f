"""The real GPTQModel on stepkeep: whole jobs first, then its seam with a small adapter."""

import json
import os
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
import stepkeep
import stepkeep.gptqmodel
import torch
from safetensors.torch import load_file

os.environ["GPTQMODEL_CPU_WORKERS"] = "2"

from gptqmodel.looper import gptq_checkpoint
from gptqmodel.looper.checkpoint import CheckpointStopped
from gptqmodel.looper.checkpoint_store import CheckpointConfig, CheckpointCorrupt, CheckpointError
from gptqmodel.looper.extension import LoopContext, LoopExtensions, LoopPlan, LoopStep
from gptqmodel.looper.input_cache import InputCache
from gptqmodel.models.base import BaseQModel
from gptqmodel.utils import device_telemetry

JOB = Path(__file__).parent / "gptq_job.py"


def test_job_that_is_killed_and_stopped_saves_what_stock_gptqmodel_does(
    start, wait_for_commit, small_model, tmp_path, root
):
    log = tmp_path / "log"

    def attempt(store):
        with log.open("w") as file:
            where = root if store == "stepkeep" else "stock-ckpt"
            return start(JOB, small_model, where, store, store, stdout=file, stderr=file)

    def events():
        return json.loads((tmp_path / "stepkeep.json").read_text())

    assert attempt("stock").wait() == 0, log.read_text()

    wait_for_commit(process := attempt("stepkeep"), root)
    process.kill()
    assert process.wait() == -signal.SIGKILL
    killed_at = stepkeep.load(root).cursor

    wait_for_commit(process := attempt("stepkeep"), root)
    process.terminate()
    assert process.wait() == 75, log.read_text()
    stopped_at = stepkeep.load(root).cursor
    assert 0 < killed_at < stopped_at < 4
    assert ["checkpoint_restore_complete", killed_at] in events()
    assert events()[-2:] == [["checkpoint_stopped", stopped_at], ["caught CheckpointStopped", None]]

    assert attempt("stepkeep").wait() == 0, log.read_text()
    assert [c for name, c in events() if name == "checkpoint_committed"] == [
        *range(stopped_at + 1, 5)
    ]
    assert len(list(root.glob("scratch/*"))) == 1 and not any(root.glob("attempt-*"))
    stock, ours = (
        load_file(tmp_path / name / "model.safetensors") for name in ("stock", "stepkeep")
    )
    assert stock.keys() == ours.keys() and sum("qweight" in name for name in ours) == 28
    assert all(
        ours[name].dtype == t.dtype and torch.equal(ours[name], t) for name, t in stock.items()
    )


class SmallAdapter:
    """Like GPTQModel's, it hands back every earlier path at each capture."""

    def bind(self, context):
        self.model, self.paths = context.model, {}
        self.execution = SimpleNamespace(execution_device_pools=lambda: {"quantization": []})
        return {"device_topology": {"visible_cuda": [self.model.gpu]}}

    def capture(self):
        offload = Path(self.model.quantize_config.offload_to_disk_path)
        fresh = {path.name: path for path in offload.iterdir()} | {"a": b"packed", "b": b"together"}
        cache = InputCache([[torch.ones(2)]], [{}], [], [])
        state = {
            "specs": {},
            "execution": {"module_devices": {}},
            "rng": torch.ones(1),
            "cuda_rng": [],
        }
        return state | {"cache": cache, "device": torch.device("cpu")}, fresh | self.paths

    def restore(self, state, paths):
        self.model.restored, self.paths = state, paths

    def committed(self, paths):
        self.model.paths = self.paths = paths


@pytest.fixture
def quantize(monkeypatch, root):
    """Drives the seam as GPTQModel's looper does, for four layers."""
    monkeypatch.setattr(gptq_checkpoint, "QuantizationCheckpointAdapter", SmallAdapter)
    stepkeep.gptqmodel.install()

    def run(stop_at=None, gpu=None, **config):
        settings = SimpleNamespace(offload_to_disk=True, offload_to_disk_path=str(root))
        gpu = {"name": "H100", "uuid": "a", "serial": "1"} | (gpu or {})
        model = SimpleNamespace(model=torch.nn.Module(), quantize_config=settings, gpu=gpu, ran=[])
        plan = LoopPlan(tuple(LoopStep("layer", i, f"layers.{i}") for i in range(4)))
        with gptq_checkpoint.checkpoint_session(CheckpointConfig(**config), model) as extension:
            extensions = LoopExtensions([extension])
            for step in plan.steps[extensions.start(LoopContext(plan, model, (), {})) :]:
                (Path(settings.offload_to_disk_path) / step.name).write_bytes(os.urandom(1 << 22))
                model.ran.append(step.index)
                if step.index == stop_at:
                    signal.raise_signal(signal.SIGINT)
                extensions.publish(step)
        return model

    yield run
    stepkeep.gptqmodel.uninstall()


def generations(root):
    return [
        g["cursor"] for g in json.loads((root / "CURRENT").read_text())["stepkeep"]["generations"]
    ]


def test_sigint_stops_and_the_state_round_trips(quantize):
    before = signal.signal(signal.SIGINT, own := lambda *_: pytest.fail("it was not set aside"))
    try:
        with pytest.raises(CheckpointStopped):
            quantize(stop_at=1)
    finally:
        assert signal.signal(signal.SIGINT, before) is own
    model = quantize()
    assert model.ran == [2, 3] and model.restored["device"] == torch.device("cpu")
    cache = model.restored["cache"]
    assert type(cache) is InputCache and cache.src_inputs[0][0] is cache.layer_inputs[0][0]
    assert model.paths["a"].read_bytes() == b"packed" and model.paths["layers.0"].is_file()


def test_earlier_paths_are_not_read_again(quantize):
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    before = bytes_read()
    quantize()
    # Each of the four files is read to store it, and to check the path that GPTQModel gets back.
    # Reading the earlier ones again would add six.
    assert round((bytes_read() - before) / (1 << 22)) == 8


def test_config_fields_keep_their_meaning(quantize, root, tmp_path):
    with pytest.raises(CheckpointError, match="required"):
        quantize(resume="required")
    quantize(keep_last=3)
    quantize(path=tmp_path / "elsewhere", interval="layer:3")
    assert (generations(root), generations(tmp_path / "elsewhere")) == ([4, 3, 2], [4, 3])
    with pytest.raises(CheckpointError, match="never"):
        quantize(resume="never")

    other_card = {"uuid": "b", "serial": None}
    with pytest.raises(CheckpointError, match=r"device_topology\.visible_cuda\.0\.uuid"):
        quantize(gpu=other_card)
    assert quantize(gpu=other_card, strict_device_check=False).ran == []
    with pytest.raises(CheckpointError, match="A100"):
        quantize(gpu={"name": "A100"}, strict_device_check=False)

    (root / "CURRENT").write_bytes(b"")
    with pytest.raises(CheckpointCorrupt):
        quantize()


def test_keywords_of_install_win_over_config_fields(quantize, root):
    stepkeep.gptqmodel.install(keep_last=4, interval="step:2")
    quantize(keep_last=2, interval="layer:1")
    assert generations(root) == [4, 2]


def test_uninstall_gives_every_seam_back():
    def seams():
        return dict(vars(gptq_checkpoint)), BaseQModel.quantize

    before = seams()
    stepkeep.gptqmodel.install()
    stepkeep.gptqmodel.install(allow_unknown=True)
    assert seams() != before
    stepkeep.gptqmodel.uninstall()
    assert seams() == before


def test_events_reach_its_telemetry(quantize):
    device_telemetry.clear_device_telemetry_records()
    with device_telemetry.device_telemetry_scope(True):
        quantize()
        quantize()
        quantize(gpu={"uuid": "b"}, strict_device_check=False)
    records = device_telemetry.get_device_telemetry_records()
    validated = [r for r in records if r["event"] == "checkpoint_topology_validated"]
    assert [record["physical_identity_matched"] for record in validated] == [True, False]
    assert [r["cursor"] for r in records if r["event"] == "checkpoint_committed"] == [1, 2, 3, 4]


def test_device_check_of_install_says_which_gpus_will_do(quantize):
    quantize()
    stepkeep.gptqmodel.install(device_check="same-model")
    quantize(gpu={"uuid": "b"})
    with pytest.raises(CheckpointError, match=r'(?s)A100.*device_check="any"'):
        quantize(gpu={"name": "A100"})
    stepkeep.gptqmodel.install(device_check="any")
    assert quantize(gpu={"name": "A100"}).ran == []


def test_root_that_its_own_store_began_is_left_to_it(quantize, root):
    stepkeep.gptqmodel.uninstall()
    with pytest.raises(CheckpointStopped):
        quantize(stop_at=1)
    stepkeep.gptqmodel.install()
    with pytest.warns(stepkeep.RunWarning, match="checkpoint of GPTQModel's own store"):
        assert quantize().ran == [2, 3]
    assert not (root / "work").exists()


def test_install_refuses_at_once_what_cannot_work(monkeypatch):
    for keywords in (
        {"steps": 2},
        {"backgrund": False},
        {"staging_bytes": -1},
        {"allow_unknown": 1},
    ):
        with pytest.raises(stepkeep.Invalid, match=next(iter(keywords))):
            stepkeep.gptqmodel.install(**keywords)
    monkeypatch.delattr(gptq_checkpoint, "checkpoint_session")
    with pytest.raises(stepkeep.Error, match="checkpoint_session is missing"):
        stepkeep.gptqmodel.install()
