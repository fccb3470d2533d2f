"""Attempts at tiny GPTQModel jobs, each in a process of its own.

An attempt reaches `layer-N` as it begins a layer. It reaches `work` once in each layer, when some
of its modules are quantized, and once in the save.
"""

import json
import os
import queue
import signal
import sys
from functools import partial
from pathlib import Path

from plugin_jobs import KILLED, Attempts, differing_tensors, reach, reach_on_call, saved_tensors

attempts = Attempts("gptq_preload")


def build(model_type, folder):
    _enter(folder.parent)
    import gptq_models

    gptq_models.build(model_type, folder)


def job(source, folder, *, install=None, checkpoint="ckpt", before=None, call=None, **settings):
    """Quantizes `source` to `folder/out`. `install` has the plug-in's keywords, or is `None`."""
    _enter(folder)
    import gptq_models
    import stepkeep.gptqmodel
    from gptqmodel import CheckpointConfig, GPTQModel, QuantizeConfig
    from gptqmodel.models.base import BaseQModel

    events = queue.Queue()
    if install is not None:
        stepkeep.gptqmodel.install(**install, on_event=events.put)
    _mark_points(None if install is None or "interval" in install else events)
    call = {"calibration": gptq_models.rows()} | (call or {})
    if install is not None and checkpoint:
        call["checkpoint"] = CheckpointConfig(path=checkpoint)
    if before is not None:
        before(call)
    settings = {"bits": 4, "group_size": 32, "device": "cpu"} | settings
    model = GPTQModel.load(str(source), QuantizeConfig(**settings))
    # A multimodal type wants conversations and a real processor. It gets the rows of text too.
    model.prepare_dataset = partial(BaseQModel.prepare_dataset, model)
    model.quantize(**call)
    model.save("out")


def _enter(folder):
    import gptq_preload

    os.environ.pop("PYTEST_CURRENT_TEST", None)
    os.environ |= gptq_preload.ENVIRONMENT
    sys.argv[:] = ["job"]
    folder.mkdir(parents=True, exist_ok=True)
    os.chdir(folder)
    # A job that hangs ends, and shows as this signal.
    signal.alarm(100)


def _mark_points(events):
    from gptqmodel.looper import stage_layer
    from gptqmodel.models import writer

    run_subset, begun = stage_layer.run_subset_stage, []

    def marked(**keywords):
        if is_first := keywords["layer_index"] not in begun:
            begun.append(keywords["layer_index"])
            reach(f"layer-{begun[-1]}")
        result = run_subset(**keywords)
        if is_first:
            # A real layer lasts long enough for the commit before it to end.
            while events and len(begun) > 1 and events.get().name != "checkpoint_committed":
                pass
            reach("work")
        return result

    stage_layer.run_subset_stage = marked
    reach_on_call(writer, "streaming_state_dict_to_shards", "work")


def layers(ended):
    return [int(point.removeprefix("layer-")) for point in ended.reached if point != "work"]


def kill_everywhere(source, folder, planned, **keywords):
    """Kills a job in each of its layers but the first, and in its save. Then lets it finish."""
    for position in range(len(planned)):
        ended = attempts.run(job, source, folder, kill="work:2", **keywords)
        assert ended.code == KILLED, last_line(ended)
        assert layers(ended) == planned[position : position + 2], f"it ran {layers(ended)}"
    ended = attempts.run(job, source, folder, **keywords)
    assert ended.code == 0, last_line(ended)
    assert not layers(ended), f"it ran {layers(ended)} again after the save"


def last_line(ended):
    lines = [line for line in ended.output.splitlines() if "Error" in line.partition(":")[0]]
    return lines[-1][:160] if lines else f"exit code {ended.code}"


def assert_same_output(folder, straight):
    assert any("qweight" in name for name in saved_tensors(straight / "out"))
    names = differing_tensors(folder / "out", straight / "out")
    assert not names, f"{len(names)} tensors differ, such as {names[0]}"
    assert _config(folder) == _config(straight), "config.json differs"


def _config(folder):
    config = json.loads(Path(folder, "out/config.json").read_text())
    for key in ("offload_to_disk_path", "timestamp"):
        config["quantization_config"]["meta"].pop(key, None)
    return config
