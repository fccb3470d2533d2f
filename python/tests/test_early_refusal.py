"""What cannot work is refused when it is given, and what `load` cannot build when it is used."""

import dataclasses
import random
import tracemalloc
from collections import OrderedDict, deque

import numpy as np
import pytest
import stepkeep
import torch
from stepkeep._loop.job import Job
from stepkeep._values import decoder_check, registry


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "by_type", {})
    monkeypatch.setattr(registry, "by_name", {})


class Box:
    def __init__(self, content):
        self.content = content


def register_box(decode=Box):
    stepkeep.register(Box, "test.Box", lambda box: box.content, decode)


ARTIFACTS = {
    "above the limit of 4096": ("é" * 2049, b""),
    "tensor's name has 4097 bytes": ("a", {"w" * 4097: torch.ones(1)}),
    "not valid Unicode": ("a", {"\ud800": torch.ones(1)}),
    "safetensors reserves": ("a", {"__metadata__": torch.ones(1)}),
    "complex128": ("a", {"w": torch.ones(1, dtype=torch.complex128)}),
    "is expanded to": ("a", {"w": torch.ones(1).expand(2**50)}),
}


@pytest.mark.parametrize("message", ARTIFACTS)
def test_artifact_is_refused_in_the_step_that_gave_it(root, message):
    name, value = ARTIFACTS[message]
    with (
        pytest.raises(stepkeep.Invalid, match=message),
        stepkeep.Run(root, 9, interval="step:9") as run,
    ):
        for step in run:
            assert step.index == 0
            run.artifacts[name] = value


def test_name_that_cannot_be_stored_is_not_registered():
    with pytest.raises(stepkeep.Invalid, match="above the limit"):
        stepkeep.register(Box, "b" * 4097, vars, Box)


def test_broken_decoder_fails_the_first_commit_that_has_its_type(root):
    register_box(lambda content: Box(content["typo"]))
    broken = pytest.raises(stepkeep.Invalid, match=r'state\["box"\] cannot be restored.*typo')
    with broken, stepkeep.Run(root, 5) as run:
        for step in run:
            run.state["box"] = Box({"size": 1}) if step.index else None
    assert stepkeep.load(root).cursor == 1


def test_dataclass_that_cannot_be_rebuilt_is_refused():
    cls = dataclasses.make_dataclass(
        "Odd", ["a"], namespace={"__new__": lambda c, a: object.__new__(c)}
    )
    stepkeep.register(cls, "test.Odd")
    with pytest.raises(stepkeep.Invalid, match=r"state\[0\] cannot be restored"):
        Job(rng=False).check_state([cls(1)])


def test_decoder_that_returns_another_type_warns():
    register_box(lambda content: None)
    with pytest.warns(stepkeep.RunWarning, match="will be the NoneType"):
        Job(rng=False).check_state({"box": Box(1)})


def test_decoder_is_tried_once_and_changes_neither_the_data_nor_the_generators(root):
    tried = []

    def decode(tensor):
        tried.append((tensor.tolist(), random.random(), torch.rand(1)))
        return Box(tensor.zero_())

    register_box(decode)
    box, generators = Box(torch.ones(2)), (random.getstate(), torch.get_rng_state().tolist())
    with stepkeep.Run(root, 3) as run:
        for _ in run:
            run.state["boxes"] = [Box(torch.ones(50)), box]
    assert [given for given, *_ in tried] == [[1, 1]] and box.content.tolist() == [1, 1]
    assert generators == (random.getstate(), torch.get_rng_state().tolist())
    stepkeep.register(Box, "test.Box", vars, Box)
    assert stepkeep.load(root).state["boxes"][1].content.tolist() == [1, 1]


def test_check_of_a_state_copies_no_large_array(monkeypatch):
    monkeypatch.setattr(decoder_check, "_MAX_COPY_BYTES", 1 << 20)
    register_box(lambda content: 1 / 0)
    holder = stepkeep.register(dataclasses.make_dataclass("Holder", ["array"]), "test.Holder")
    job, strided = Job(rng=False), np.zeros(1 << 24)[::2]
    tracemalloc.start()
    try:
        job.check_state([strided, holder(strided), Box(strided)])
        assert tracemalloc.get_traced_memory()[1] < strided.nbytes / 8
    finally:
        tracemalloc.stop()
    with pytest.raises(stepkeep.Invalid, match="division by zero"):
        job.check_state([Box(strided), Box(strided[:9])])


def doubled(wrap, times=60):
    value = 0
    for _ in range(times):
        value = wrap(value)
    return value


UNFOLDING = {
    "lists": lambda: doubled(lambda v: [v, v]),
    "dicts": lambda: doubled(lambda v: {"a": v, "b": v}),
    "sets": lambda: doubled(lambda v: frozenset({(v, 0), (v, 1)}), 40),
    "text": lambda: ["x" * 2**22] * 600,
    "keys": lambda: [{key: 1} for key in ["x" * 2**22] * 600],
}


@pytest.mark.parametrize("make", UNFOLDING.values(), ids=UNFOLDING)
def test_value_that_unfolds_is_refused(root, resumed, make):
    with pytest.raises(stepkeep.Invalid, match=r"state.*limit of 2048 MiB"):
        resumed({"v": make()})
    with pytest.raises(stepkeep.Invalid, match=r"identity.*limit of 16 MiB"):
        stepkeep.Run(root, 1, {"v": make()})


def test_other_values_that_unfold_are_refused(resumed):
    register_box()
    for value in ([bytes(2**22)] * 600, doubled(lambda v: Box((v, v)))):
        with pytest.raises(stepkeep.Invalid, match="limit of 2048 MiB"):
            resumed({"v": value})
    with pytest.raises(stepkeep.Invalid, match="is expanded to"):
        resumed({"v": np.broadcast_to(1.0, 2**50)})


def test_only_repeats_count_towards_the_limit(resumed, monkeypatch):
    monkeypatch.setattr("stepkeep._values.encode._MAX_REPEATED_BYTES", 10_000)
    row = list(range(100))
    state = {
        "distinct": [[bytes([i]) * 1000, *row] for i in range(100)],
        "labels": ["cat", None] * 10_000,
        "few": [row, row, row],
    }
    back = resumed(state | {"tied": [torch.ones(10_000)] * 100})
    assert all(back[name] == value for name, value in state.items())
    assert back["few"][0] is not back["few"][1]


def test_repeat_counts_as_deep_as_it_lies(resumed):
    chain = [[]]
    for _ in range(5000):
        chain.append([chain[-1]])
    with pytest.raises(stepkeep.Invalid, match=r'state\["chain"\]\[126\].*nested more than 128'):
        resumed({"chain": chain})


def test_value_that_appears_twice_is_encoded_for_each(resumed):
    stepkeep.register(Box, "test.Box", lambda box: box.content / 2, lambda half: Box(half.mul_(2)))
    row = [Box(torch.ones(1)), random.Random()]
    first, second = resumed({"rows": [row, row]})["rows"]
    assert first[0].content.item() == second[0].content.item() == 1 and first[1] is second[1]


def test_encoder_may_reuse_its_list(resumed):
    scratch = [None]

    def encode(box):
        scratch[0] = box.content
        return scratch

    stepkeep.register(Box, "test.Box", encode, lambda fields: Box(*fields))
    assert [box.content for box in resumed({"boxes": [Box(1), Box(2)]})["boxes"]] == [1, 2]


def test_load_fails_only_where_an_unregistered_value_is_used(resumed, root):
    register_box()
    outer = type("Outer", (Box,), {})
    stepkeep.register(outer, "test.Outer", vars, lambda fields: outer(*fields.values()))
    box = Box(torch.ones(2))
    resumed(
        {
            "n": 1,
            "box": box,
            "in": {"queue": deque([box, 2]), "outer": outer(box)},
            "ordered": OrderedDict(a=box, b=3),
        }
    )
    del registry.by_name["test.Box"]

    snapshot = stepkeep.load(root)
    state = snapshot.state
    assert (state["n"], state["in"]["queue"][1]) == (1, 2) and "test.Box" in repr(state)
    assert state["ordered"]["b"] == 3
    for use in (
        lambda: state["box"],
        lambda: state.get("box"),
        lambda: state["in"]["outer"],
        lambda: state["in"]["queue"][0].content,
        lambda: bool(state["in"]["queue"][0]),
        lambda: state["in"]["queue"] == deque([None, 2]),
    ):
        with pytest.raises(stepkeep.Error, match=r"state\[.*no type is registered as 'test.Box'"):
            use()
    with pytest.raises(stepkeep.Error, match="no type is registered"):
        resumed({})
    register_box()
    assert type(snapshot.state) is dict and snapshot.state["box"].content.tolist() == [1, 1]
