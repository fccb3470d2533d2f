"""`device_check="any"` moves all that remembers a device. Roots are relabelled to name a GPU."""

from contextlib import contextmanager

import pytest
import stepkeep
import torch
from stepkeep._tensors import streams, torch_backend
from stepkeep._tracking.records.record import StepRecord
from stepkeep._values import generators
from test_accelerators import install  # noqa: F401

ON_CPU = {"device_check": "any", "devices": {"quantize": ["cpu"]}}


@contextmanager
def as_if_on(device):
    """Whatever is saved meanwhile is said to be on `device`."""
    raw, reduce, describe = torch_backend.RawTensor, generators.reduce, StepRecord.description

    def relabelled_generator(value):
        found = reduce(value)
        is_ours = found and found[0] == "torch.Generator"
        return (found[0], (device, bytes(16))) if is_ours else found

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch_backend, "plain", lambda tensor: None)
        patch.setattr(torch_backend, "RawTensor", lambda *a: raw(*a[:3], device, *a[4:]))
        patch.setattr(generators, "reduce", relabelled_generator)
        patch.setattr(
            StepRecord, "description", lambda r: describe(r).replace(b"cpu", device.encode())
        )
        yield


def save(root, state):
    with stepkeep.Run(root, 1, devices={}) as run:
        for _ in run:
            run.state.update(state)


def test_state_of_a_gpu_resumes_on_the_cpu_with_a_warning(root):
    large, events = torch.rand(1 << 17), []
    state = {"large": large, "again": large, "on": torch.device("cuda:9"), "g": torch.Generator()}
    with as_if_on("cuda:9"):
        save(root, state)
    with (
        pytest.raises(stepkeep.Mismatch, match="`any`"),
        stepkeep.Run(root, 1, devices={"q": "cpu"}),
    ):
        pass
    draws = []
    for _ in range(2):
        with stepkeep.Run(root, 1, on_event=events.append, **ON_CPU) as run:
            assert torch.equal(run.state["large"], large)
            assert run.state["again"] is run.state["large"]
            assert run.state["on"] == torch.device(run.device_for("cuda:9")) == torch.device("cpu")
            draws.append(torch.rand(4, generator=run.state["g"]).tolist())
    assert draws[0] == draws[1]
    assert any("other devices: results may not be bit-exact" in e.message for e in events)


def test_large_tensor_is_read_straight_into_the_mapped_device(install, root, monkeypatch):  # noqa: F811
    with as_if_on("cuda:7"):
        save(root, {"x": torch.ones(1 << 17)})
    install("xpu", [])
    asked, empty_on = [], torch_backend.empty_on
    monkeypatch.setattr(
        torch_backend, "empty_on", lambda on, *a: asked.append(on) or empty_on("cpu", *a)
    )
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, on: asked.append(on) or tensor)
    written, writer = [], streams.writer
    monkeypatch.setattr(streams, "writer", lambda t, order: written.append(t) or writer(t, order))
    moves = {torch.device("cuda:7"): "xpu:2"}
    with stepkeep.Run(root, 1, devices={}, device_check="any", device_map=moves) as run:
        assert run.state["x"] is written[0] and run.state["x"].all()
    assert {device for device in asked if device != "cpu"} == {"xpu:2"}


@pytest.mark.parametrize(
    ("count", "moves", "expected"),
    [
        (0, {}, []),
        (2, {}, [0, 1]),
        (4, {}, [0, 1, 2, None]),
        (4, {"xpu:0": "xpu:3", "xpu:1": "xpu:2"}, [None, None, 2, 0]),
    ],
)
def test_global_generators_follow_their_devices(install, root, count, moves, expected):  # noqa: F811
    install("xpu", [0])
    save(root, {})
    accelerator = install("xpu", [])
    accelerator.generators = [None] * count
    with pytest.raises(stepkeep.Error, match='"any"'), stepkeep.Run(root, 1, devices={}) as run:
        run.start()
    with stepkeep.Run(root, 1, devices={}, device_check="any", device_map=moves) as run:
        run.start()
    assert [
        state if state is None else state.item() for state in accelerator.generators
    ] == expected


class WithExtra(torch.nn.Linear):
    extra = None

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


def test_tensors_that_steps_added_to_a_tracked_model_move(root):
    def attempt(**keywords):
        torch.manual_seed(0)
        model = torch.nn.Sequential(WithExtra(2, 2))
        with stepkeep.Run(root, ["0"], **keywords) as run:
            run.track(model)
            for step in run:
                step.module.register_buffer("scale", torch.ones(2))
                step.module.extra = {"zero": torch.ones(3)}
        return model[0]

    with as_if_on("cuda:9"):
        attempt(devices={})
    with pytest.raises(stepkeep.Error, match=r'to cuda:9.*device_check="any"'):
        attempt(devices={})
    layer = attempt(**ON_CPU)
    assert (layer.scale.tolist(), layer.extra["zero"].tolist()) == ([1] * 2, [1] * 3)


@pytest.mark.parametrize(
    ("keywords", "named"),
    [
        ({"device_map": ["cuda:0"]}, "device_map"),
        ({"device_map": {"cuda:0": "GPU 1"}}, '"GPU 1" is not a device'),
        ({"device_map": {"cuda:0": "cuda"}}, "say which GPU"),
        ({"device_map": {"cuda:0": "xpu:99"}}, "xpu:99, which this run does not have"),
        ({"device_map": {"cuda:0": "gpu:0"}}, "gpu:0, which this run does not have"),
        ({"device_map": {"cuda:0": "cpu"}, "device_check": "strict"}, "needs the device check"),
    ],
)
def test_bad_map_is_refused_by_name(root, keywords, named):
    save(root, {})
    keywords = {"devices": {}, "device_check": "any"} | keywords
    with pytest.raises(stepkeep.Error, match=named), stepkeep.Run(root, 1, **keywords):
        pass
