"""The standard library's types, generators and unusual keys in a state."""

import datetime as dt
import enum
import random
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path, PosixPath, PurePosixPath, PureWindowsPath
from zoneinfo import ZoneInfo

import numpy as np
import pytest
import stepkeep
import torch
from stepkeep import _native
from stepkeep._values import registry
from stepkeep.testing import check_resume

VALUES = {
    "paths": [Path("/x/é.bin"), Path(), PurePosixPath("//host/../a"), PureWindowsPath(r"C:\m")],
    "dates": [dt.date.min, dt.time(23, 59, 1, 7, fold=1), dt.datetime.max],
    "durations": [dt.timedelta(microseconds=-1), dt.timedelta.max],
    "zones": [
        dt.datetime(2027, 10, 31, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin")),
        dt.datetime(2027, 1, 1, tzinfo=dt.UTC),
        dt.time(1, tzinfo=dt.timezone(dt.timedelta(hours=5, minutes=45), "NPT")),
        dt.timezone(dt.timedelta(hours=-3)),
    ],
    "counters": [Counter("mississippi"), Counter({(1, 2): -0.5, None: 0})],
    "defaults": [defaultdict(kind, z=1, a=2) for kind in (None, int, set, Counter, deque)],
    "queues": [deque(), deque([1, [2]], maxlen=2), deque(maxlen=0)],
    "others": [frozenset({3}), bytearray(b"\0\xff"), complex(-0.0, 2), range(10**40, 0, -7)],
    "keys": {None: 0, -0.0: 1, (1, ("a", 2.5)): 2, "x": 3, b"k": 4, 2**200: 5, Path("p"): 6},
    "more keys": OrderedDict({torch.float16: 1, np.int64(3): 2, frozenset({1}): 3}),
}


@pytest.mark.parametrize("value", VALUES.values(), ids=VALUES)
def test_value_comes_back_as_it_was(resumed, value):
    back = resumed({"value": value})["value"]
    assert back == value and repr(back) == repr(value)


@pytest.mark.parametrize("rng", [False, True])
def test_state_itself_takes_a_tuple_as_a_key(resumed, root, rng):
    state = {("layer", 0): 1.5, "done": 1}
    assert resumed(state, rng=rng) == state == stepkeep.load(root).state


def stored_tree(root):
    """A state without tensors, before its records are decoded."""
    return _native.load(root).state.read(None)


def test_type_that_the_program_registered_keeps_its_codec(resumed, root, monkeypatch):
    monkeypatch.setattr(registry, "by_type", {})
    stepkeep.register(PosixPath, "test.path", lambda path: path.name, Path)
    assert resumed({"path": Path("a/b")}) == {"path": Path("b")}
    assert stored_tree(root)["path"].name == "test.path"


def test_keys_that_the_tree_has_need_no_record(resumed, root):
    resumed({"old": {"a": 1, 2: 3, False: 4}, "set": {10, 9, "b"}})
    tree = stored_tree(root)
    assert tree["old"] == {"a": 1, 2: 3, False: 4} and tree["set"].value == ["b", 10, 9]


def test_registered_enum_is_a_key(resumed):
    kind = stepkeep.register(enum.Enum("Kind", ["A"]), "test.Kind")
    assert resumed({"by kind": {kind.A: 1}})["by kind"] == {kind.A: 1}


@pytest.mark.parametrize("key", [random.Random(), (1, torch.nn.Parameter(torch.ones(1)))])
def test_key_that_is_found_by_its_address_is_refused(resumed, key):
    with pytest.raises(stepkeep.Invalid, match="could not be looked up after a resume"):
        resumed({"optimizer": defaultdict(dict, {key: {}})})


def numpy_generator(bits):
    # An odd number of 32-bit draws leaves half a word in the generator.
    return lambda: np.random.Generator(bits(5)), lambda g: g.random(3, "f4").tolist()


GENERATORS = {
    "random": (lambda: random.Random(5), lambda g: g.gauss()),
    "torch": (lambda: torch.Generator().manual_seed(5), lambda g: torch.randn(1, generator=g)),
    "RandomState": (lambda: np.random.RandomState(5), lambda g: g.randn()),
    "RandomState on PCG64": (
        lambda: np.random.RandomState(np.random.PCG64(5)),
        lambda g: g.randn(),
    ),
    "bits": (lambda: np.random.Philox(key=5), lambda g: g.random_raw()),
    "spawned": (lambda: np.random.default_rng([1, 2]), lambda g: g.spawn(1)[0].random()),
    "seeds": (np.random.SeedSequence, lambda s: s.spawn(1)[0].generate_state(1).tolist()),
} | {
    name: numpy_generator(getattr(np.random, name))
    for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
}


@pytest.mark.parametrize(("make", "draw"), GENERATORS.values(), ids=GENERATORS)
def test_generator_goes_on_where_it_was_and_stays_one(resumed, make, draw):
    generator = make()
    draw(generator)
    back = resumed({"one": generator, "again": [generator], "another": make()})
    assert type(back["one"]) is type(generator)
    assert back["one"] is back["again"][0] and back["one"] is not back["another"]
    assert [draw(back["one"]) for _ in range(3)] == [draw(generator) for _ in range(3)]


def test_generators_on_the_same_bits_still_share_them(resumed):
    bits = np.random.PCG64(1)
    first, second = resumed({"both": [np.random.Generator(bits) for _ in range(2)]})["both"]
    assert first is not second and first.bit_generator is second.bit_generator


@pytest.mark.parametrize(
    "generator", [torch.default_generator, random.random.__self__, np.random.rand.__self__]
)
def test_global_generator_is_refused(resumed, generator):
    with pytest.raises(stepkeep.Invalid, match=r'state\["g"\].*global generator'):
        resumed({"g": generator})


@pytest.mark.parametrize(
    "value",
    [deque([torch.tensor(torch.nan)]), {(0, 1): np.inf}, Counter(a=np.nan), complex(0, np.inf)],
)
def test_check_finite_sees_into_them(resumed, value):
    with pytest.raises(stepkeep.Invalid, match=r'state\["v"\].*check_finite'):
        resumed({"v": value}, check_finite=True)


def test_check_resume_sees_into_them():
    def job(root, saves=True):
        generator = np.random.default_rng(1)
        with stepkeep.Run(root, 2) as run:
            if saves:
                generator = run.state.setdefault("generator", generator)
            for step in run:
                run.state.setdefault("drawn", deque()).append({(step.index,): generator.random()})

    check_resume(job)
    with pytest.raises(AssertionError, match="drawn"):
        check_resume(lambda root: job(root, saves=False))
