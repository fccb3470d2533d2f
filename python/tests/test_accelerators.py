"""Accelerators are waited for, their tensors move in pieces, and their generators are saved."""

import threading
from types import SimpleNamespace

import pytest
import stepkeep
import torch
from stepkeep._tensors import allocation, streams, torch_backend
from stepkeep._values import global_rng

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class Accelerator:
    """Stands in for `torch.cuda` or `torch.xpu`. Its queue runs only when it is waited for."""

    def __init__(self, used):
        self.used, self.waits, self.queue = used, [], []
        self.generators = [torch.tensor([index], dtype=torch.uint8) for index in range(3)]

    def is_initialized(self):
        return bool(self.used)

    def init(self):
        self.used = self.used or [0]

    def device_count(self):
        return len(self.generators)

    def memory_reserved(self, index):
        return int(index in self.used)

    def synchronize(self, index):
        self.waits.append(index)
        while self.queue:
            self.queue.pop()()

    def get_rng_state_all(self):
        return self.generators

    def set_rng_state(self, state, index):
        assert self.used, "torch would put it off"
        self.generators[index] = state


@pytest.fixture
def install(monkeypatch):
    def install_accelerator(kind, used):
        accelerator = Accelerator(used)
        for name in vars(Accelerator):
            if not name.startswith("_"):
                monkeypatch.setattr(getattr(torch, kind), name, getattr(accelerator, name))
        if kind == "cuda":
            has_context = accelerator.memory_reserved
            monkeypatch.setattr(torch._C, "_cuda_hasPrimaryContext", has_context, raising=False)
        return accelerator

    return install_accelerator


@pytest.mark.parametrize("kind", ["cuda", "xpu"])
@pytest.mark.parametrize("used", [[], [1], [0, 2]])
def test_only_the_devices_in_use_are_waited_for(install, kind, used):
    accelerator = install(kind, used)
    torch_backend.synchronize()
    assert accelerator.waits == used


@pytest.mark.parametrize("memory", [0, 4096])
def test_mps_is_waited_for_and_its_generator_saved_once_it_holds_memory(monkeypatch, memory):
    calls = []
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "driver_allocated_memory", lambda: memory)
    monkeypatch.setattr(torch.mps, "synchronize", lambda: calls.append("wait"))
    monkeypatch.setattr(torch.mps, "get_rng_state", lambda: "state")
    monkeypatch.setattr(torch.mps, "set_rng_state", calls.append)
    torch_backend.synchronize()
    global_rng.restore(global_rng.capture())
    assert calls == (["wait", "state"] if memory else [])


@pytest.mark.parametrize("kind", ["cuda", "xpu"])
def test_generators_of_the_devices_are_restored(install, root, kind):
    install(kind, [0])
    with stepkeep.Run(root, 1, devices={}) as run:
        for step in run:
            step.skip()
    accelerator = install(kind, [])
    accelerator.generators = [None] * 3
    with stepkeep.Run(root, 1, devices={}) as run:
        run.start()
    assert [state.item() for state in accelerator.generators] == [0, 1, 2]


# With gaps, so that they are copied as soon as they are seen.
READERS = {
    "tensor": lambda host: {"w": host[::2]},
    "array": lambda host: {"w": host.numpy()[::2]},
    "buffer": lambda host: memoryview(host.numpy())[::2],
}


@pytest.mark.parametrize("with_adapter", [False, True])
@pytest.mark.parametrize("reader", READERS)
def test_artifact_is_read_after_a_copy_that_deferred_work_began(
    install, root, reader, with_adapter
):
    gpu, host = install("cuda", [0]), torch.zeros(4, dtype=torch.uint8)
    artifacts = {"a": READERS[reader](host)}
    adapter = SimpleNamespace(capture=lambda: ({}, artifacts), restore=print)
    with stepkeep.Run(root, 1, devices={}, adapter=adapter if with_adapter else None) as run:
        for _ in run:
            run.defer(SimpleNamespace(result=lambda: gpu.queue.append(lambda: host.fill_(7))))
            if not with_adapter:
                run.artifacts.update(artifacts)
    assert stepkeep.load(root).artifacts["a"].read().endswith(b"\7\7")


@pytest.mark.parametrize("with_adapter", [False, True])
def test_state_is_read_after_one_wait(install, root, with_adapter):
    gpu, host = install("cuda", [0]), torch.zeros(100, 4)
    state = {"rows": [row[::2] for row in host]}
    adapter = SimpleNamespace(capture=lambda: (state, {}), restore=print)
    with stepkeep.Run(root, 1, devices={}, adapter=adapter if with_adapter else None) as run:
        for _ in run:
            run.defer(SimpleNamespace(result=lambda: gpu.queue.append(lambda: host.fill_(7))))
            if not with_adapter:
                run.state.update(state)
    assert [row.tolist() for row in stepkeep.load(root).state["rows"]] == [[7, 7]] * 100
    assert gpu.waits == [0]


def test_every_dtype_is_restored_under_deterministic_algorithms(resumed):
    noise = torch.randint(0, 2, (3, 32), dtype=torch.uint8)
    state = {name: noise.clone().view(getattr(torch, name)) for name in torch_backend._DTYPES}
    torch.use_deterministic_algorithms(True)
    try:
        back = resumed(state)
    finally:
        torch.use_deterministic_algorithms(False)
    for name, tensor in state.items():
        assert back[name].dtype == tensor.dtype and torch.equal(back[name].view(torch.uint8), noise)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def device(request, monkeypatch):
    """A device whose tensors are streamed. The CPU is passed off as one."""
    find = torch_backend.find

    def find_elsewhere(tensor, where):
        found = find(tensor, where)
        return found._replace(view=found.view._replace(device="elsewhere"))

    monkeypatch.setattr(torch_backend, "find", find_elsewhere)
    monkeypatch.setattr(torch_backend, "plain", lambda tensor: None)
    monkeypatch.setattr(allocation, "_is_on_host", lambda device: False)
    return request.param


@pytest.mark.parametrize("interval", [1, 2])
@pytest.mark.parametrize("keywords", [{}, {"staging_bytes": "100KB"}, {"background": False}])
def test_large_tensors_leave_in_small_pieces_on_the_loops_thread(
    root, monkeypatch, device, keywords, interval
):
    pieces, fetch = [], streams._fetch

    def note_and_fetch(flat, offset, size):
        pieces.append((size, threading.get_ident()))
        return fetch(flat, offset, size)

    monkeypatch.setattr(streams, "_fetch", note_and_fetch)
    matrix = torch.rand(2049, 1025, device=device)
    layer = {"w": matrix, "transposed": matrix.t(), "bias": matrix[0], "v": matrix[:99].half()}
    with stepkeep.Run(root, 3, interval=interval, rng=False, **keywords) as run:
        run.start()
        for step in range(2):
            run.state["x"] = matrix.clone().t()
            run.artifacts[str(step)] = given = {name: t.clone() for name, t in layer.items()}
            run.boundary(step)
            for tensor in (run.state["x"], *given.values()):
                tensor.zero_()
        run.flush()
        snapshot = stepkeep.load(root, device)
        run.boundary(2)
    assert torch.equal(snapshot.state["x"], matrix.t()) and snapshot.state["x"].stride(0) == 1
    for stored in snapshot.artifacts.values():
        assert all(torch.equal(t, layer[name]) for name, t in stored.tensors(device=device).items())
    assert max(size for size, _ in pieces) == 2 << 20
    assert sum(size for size, _ in pieces) > 3 * matrix.nbytes
    assert {thread for _, thread in pieces} == {threading.get_ident()}


def test_resume_writes_large_tensors_in_pieces_and_falls_back_over_damage(
    root, monkeypatch, device
):
    saved = [torch.rand(1025, 1, 513, device=device).permute(2, 1, 0) for _ in range(2)]
    with stepkeep.Run(root, 2, rng=False) as run:
        for step in run:
            run.state["x"] = saved[step.index]
    newest = saved[1].permute(2, 1, 0).cpu().numpy().tobytes()
    [damaged] = [path for path in (root / "objects").iterdir() if path.read_bytes() == newest]
    damaged.chmod(0o644)
    damaged.write_bytes(bytes(len(newest)))

    made, writer = [], streams.writer
    monkeypatch.setattr(streams, "writer", lambda t, order: made.append(t) or writer(t, order))
    with stepkeep.Run(root, 2, rng=False) as run:
        assert run.cursor == 1 and run.state["x"] is made[1]
        assert torch.equal(run.state["x"], saved[0]) and run.state["x"].stride(0) == 1
        for _ in run:
            run.state["x"] = saved[1]


@needs_cuda
@pytest.mark.parametrize("on_host", [False, True])
@pytest.mark.parametrize("as_artifact", [False, True])
def test_work_on_a_side_stream_is_waited_for(root, on_host, as_artifact):
    source = torch.ones(1 << 20, device="cuda")
    target = torch.zeros(1 << 20).pin_memory() if on_host else torch.zeros_like(source)
    torch.cuda.synchronize()
    with stepkeep.Run(root, 1) as run:
        for _ in run:
            with torch.cuda.stream(torch.cuda.Stream()):
                torch.cuda._sleep(10**9)
                target.copy_(source, non_blocking=True)
            (run.artifacts if as_artifact else run.state)["a"] = {"w": target}
    snapshot = stepkeep.load(root)
    assert (snapshot.artifacts["a"].tensors() if as_artifact else snapshot.state["a"])["w"].all()


@needs_cuda
def test_generator_comes_back_on_its_gpu(resumed):
    generator = torch.Generator("cuda:0").manual_seed(1)
    torch.rand(5, generator=generator, device="cuda:0")
    back = resumed({"g": generator})["g"]
    assert torch.equal(*(torch.rand(5, generator=g, device="cuda:0") for g in (back, generator)))
