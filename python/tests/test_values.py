"""What a state can hold, and what it refuses."""

import dataclasses
import enum
import struct
import typing
from collections import OrderedDict, defaultdict

import numpy as np
import pytest
import stepkeep
import torch


def bits(tensor):
    return bytes(tensor.detach().clone(memory_format=torch.contiguous_format).untyped_storage())


def test_plain_values_keep_their_types(resumed):
    state = {
        "scalars": [
            None,
            True,
            0,
            -1,
            2**128 - 1,
            -(2**127),
            10**60,
            -(10**60),
            1.5,
            "é\0",
            b"\xff",
        ],
        "containers": ([], (), {}, set(), [(1, [2])], {(1, 2), "a", None}),
        "keys": {"b": 1, "a": 2, 7: 3, False: 4},
        "ordered": OrderedDict(z=1, a=2),
        "large": bytes(range(256)) * 2000,
        3: "a key that is no str",
    }
    back = resumed(state)
    assert back == state
    state["containers"], back["containers"] = state["containers"][:-1], back["containers"][:-1]
    assert repr(back) == repr(state)


def test_floats_keep_their_bits(resumed):
    patterns = [0x7FF8000000000123, 0xFFF0000000000000, 0x8000000000000000, 1]
    floats = [struct.unpack("d", struct.pack("Q", pattern))[0] for pattern in patterns]
    back = resumed({"floats": floats})["floats"]
    assert [struct.unpack("Q", struct.pack("d", value))[0] for value in back] == patterns


DTYPES = (
    "bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32 float64 "
    "complex64 complex128 float8_e5m2 float8_e4m3fn float8_e8m0fnu float8_e4m3fnuz "
    "float8_e5m2fnuz float4_e2m1fn_x2"
)


@pytest.mark.parametrize("name", DTYPES.split())
def test_every_torch_dtype_comes_back_bit_for_bit(resumed, name):
    noise = torch.randint(0, 2 if name == "bool" else 256, (3, 32), dtype=torch.uint8)
    tensor = noise.view(getattr(torch, name))
    back = resumed({"t": tensor})["t"]
    assert (back.dtype, back.shape) == (tensor.dtype, tensor.shape)
    assert torch.equal(back.view(torch.uint8), noise)


DENSE = {
    "0-d": lambda: torch.tensor(1.5, dtype=torch.bfloat16),
    "empty": lambda: torch.empty(0, 3),
    "transposed": lambda: torch.randn(3, 5).T,
    "large transposed": lambda: torch.randn(300, 500).T,
    "channels last": lambda: torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
    "column": lambda: torch.randn(1, 3).T,
    "row": lambda: torch.randn(3, 1).T,
    "offset": lambda: torch.randn(9)[3:],
}


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("make", DENSE.values(), ids=DENSE)
def test_dense_tensors_keep_their_strides_and_own_their_memory(resumed, make, background):
    tensor = make()
    back = resumed({"t": tensor}, background=background)["t"]
    assert (back.dtype, back.stride(), bits(back)) == (tensor.dtype, tensor.stride(), bits(tensor))
    assert back._base is None
    back.zero_().resize_(back.numel() + 100)
    tensor.resize_(tensor.numel() + 100)


def test_strided_expanded_and_conjugate_views_keep_their_values(resumed):
    state = {
        "strided": torch.randn(6, 8)[::2, 1::3],
        "strided transposed": torch.randn(6, 8).T[::2],
        "expanded": torch.randn(1, 4).expand(3, 4),
        "conjugate": torch.randn(3, dtype=torch.complex64).conj(),
    }
    back = resumed(state)
    assert all(torch.equal(back[name], tensor) for name, tensor in state.items())
    assert back["strided transposed"].stride() == (1, 4)


def test_tied_weights_stay_tied_and_equal_ones_stay_apart(resumed):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    model[1].weight = model[0].weight
    model[1].bias = torch.nn.Parameter(model[0].bias.detach().clone(), requires_grad=False)
    back = resumed(
        {"saved": model.state_dict(), "live": [*model[0].parameters(), *model[1].parameters()]}
    )
    saved, live = back["saved"], back["live"]
    assert saved["0.weight"] is saved["1.weight"] and live[0] is live[2]
    assert saved["0.weight"].data_ptr() == live[0].data_ptr()
    assert saved["0.bias"].data_ptr() != saved["1.bias"].data_ptr()
    assert [type(p) for p in live] == [torch.nn.Parameter] * 4
    assert [p.requires_grad for p in live] == [True, True, True, False]
    assert saved._metadata == model.state_dict()._metadata


def test_overlapping_views_come_back_separate_with_a_warning(resumed):
    base = torch.arange(6.0)
    with pytest.warns(
        stepkeep.RunWarning, match=r'state\["all"\] and state\["tail"\] overlap'
    ) as seen:
        back = resumed({"all": base, "tail": base[2:]})
    assert seen[0].filename.endswith("conftest.py")
    back["all"].zero_()
    assert back["tail"].tolist() == [2, 3, 4, 5]


def test_neighbouring_views_do_not_warn(resumed):
    assert len(resumed({"rows": list(torch.randn(3, 4))})["rows"]) == 3


def test_torch_descriptions_keep_their_types(resumed):
    state = {
        "all": [torch.Size([2, 3]), torch.device("cuda:1"), torch.device("cpu"), torch.bfloat16]
    }
    assert repr(resumed(state)) == repr(state)


def test_tensor_that_requires_grad_still_does(resumed):
    back = resumed({"leaf": torch.ones(2, requires_grad=True)})["leaf"]
    assert type(back) is torch.Tensor and back.requires_grad and back.is_leaf


ARRAYS = {
    "0-d": np.array(2.5),
    "empty": np.empty((2, 0), "i4"),
    "fortran": np.asfortranarray(np.arange(6, dtype="f2").reshape(2, 3)),
    "permuted": np.arange(24).reshape(2, 3, 4).transpose(1, 2, 0),
    "bool": np.array([True, False]),
    "complex": np.array([1 + 2j]),
    "big-endian": np.arange(3, dtype=">u4"),
    "text": np.array([["a", "bcd"], ["", "é"]]).T,
    "dates": np.array(["2020-01-02", "NaT"], "datetime64[D]"),
    "records": np.array([(1, 2.0)], [("a", "i1"), ("b", "f8")]),
    "read-only": np.frombuffer(b"abcd", "u1"),
}


@pytest.mark.parametrize("array", ARRAYS.values(), ids=ARRAYS)
def test_numpy_arrays_keep_dtype_bits_and_strides(resumed, array):
    back = resumed({"a": array})["a"]
    assert type(back) is np.ndarray and back.flags.owndata and back.flags.writeable
    assert (back.dtype, back.shape, back.tobytes()) == (array.dtype, array.shape, array.tobytes())
    assert back.size == 0 or back.strides == array.strides


def test_numpy_scalars_and_views(resumed):
    scalars = [
        np.float64(1),
        np.float32("nan"),
        np.int8(-3),
        np.bool_(True),
        np.str_("x"),
        np.str_(""),
    ]
    back = resumed({"scalars": scalars, "reversed": np.arange(6)[::-2], "dtype": np.dtype("f2")})
    assert repr(back["scalars"]) == repr(scalars)
    assert back["reversed"].tolist() == [5, 3, 1] and back["dtype"] == np.float16


@dataclasses.dataclass(frozen=True)
class Cache:
    hidden: torch.Tensor
    scale: float

    def __post_init__(self):
        object.__setattr__(self, "scale", self.scale * 2)


class Mode(enum.Enum):
    FAST = "fast"


class Pair(typing.NamedTuple):
    left: int
    right: int


def test_registered_types_come_back(resumed):
    for cls in (Cache, Mode, Pair):
        stepkeep.register(cls, f"test.{cls.__name__}")
    stepkeep.register(complex, "test.complex", lambda z: (z.real, z.imag), lambda p: complex(*p))
    back = resumed({"cache": Cache(torch.ones(2), 1.0), "rest": [Mode.FAST, Pair(1, 2), 3j]})
    assert type(back["cache"]) is Cache and back["cache"].scale == 2.0
    assert repr(back["rest"]) == repr([Mode.FAST, Pair(1, 2), 3j])


def test_renamed_field_and_unregistered_type_name_their_place(resumed, root):
    stepkeep.register(old := dataclasses.make_dataclass("Changing", ["before"]), "test.Changing")
    resumed({"items": [old(1)]})
    stepkeep.register(dataclasses.make_dataclass("Changing", ["after"]), "test.Changing")
    with pytest.raises(stepkeep.Error, match=r'state\["items"\]\[0\].*before.*after'):
        resumed({})
    del stepkeep._values.registry.by_name["test.Changing"]
    snapshot = stepkeep.load(root)
    with pytest.raises(stepkeep.Error, match=r"no type is registered as 'test\.Changing'"):
        snapshot.state["items"][0].before  # noqa: B018


def test_bad_registrations_are_refused():
    stepkeep.register(Cache, "test.Cache")
    for arguments, message in [
        ((Pair, "test.Cache"), "registered for Cache"),
        ((Pair, "torch.Size"), "reserved"),
        ((object, "test.object"), "needs encode and decode"),
        ((object, "test.object", repr), "both encode and decode"),
    ]:
        with pytest.raises(stepkeep.Invalid, match=message):
            stepkeep.register(*arguments)


def cycle():
    items = []
    items.append(items)
    return items


def deep():
    value = []
    for _ in range(5000):
        value = [value]
    return value


def with_attribute():
    stepkeep.register(cls := dataclasses.make_dataclass("Extra", []), "test.Extra")
    value = cls()
    value.forgotten = 1
    return value


REFUSED = {
    "which a state cannot hold": object,
    "factory must be a built-in type": lambda: defaultdict(lambda: 1),
    "contains itself": cycle,
    "nested more than 128": deep,
    "meta tensor": lambda: torch.empty(2, device="meta"),
    "sparse": lambda: torch.eye(2).to_sparse(),
    "array of object": lambda: np.array([{}]),
    "MaskedArray": lambda: np.ma.array([1]),
    "torch.Tensor as a key": lambda: {torch.ones(1): 3},
    "not valid Unicode": lambda: "\ud800",
    "forgotten": with_attribute,
}


@pytest.mark.parametrize("message", REFUSED)
def test_anything_else_is_refused_with_its_place_and_nothing_is_published(root, message):
    with pytest.raises(stepkeep.Invalid) as refusal, stepkeep.Run(root, 3) as run:
        for step in run:
            run.artifacts[step.name] = b"x"
            run.state["cache"] = [0, 1, 2, REFUSED[message]() if step.index else 3]
    assert str(refusal.value).startswith('state["cache"][3]') and message in str(refusal.value)
    snapshot = stepkeep.load(root)
    assert (snapshot.cursor, list(snapshot.artifacts)) == (1, ["0"])


def test_tensor_whose_device_is_absent_loads_on_the_cpu_and_is_refused_on_resume(root, monkeypatch):
    real = stepkeep._tensors.torch_backend.RawTensor
    with monkeypatch.context() as patch, stepkeep.Run(root, 1, rng=False) as run:
        patch.setattr(
            stepkeep._tensors.torch_backend, "plain", lambda _: None
        )  # as for any tensor on a GPU
        patch.setattr(
            stepkeep._tensors.torch_backend, "RawTensor", lambda *a: real(*a[:3], "cuda:77", *a[4:])
        )
        for _ in run:
            run.state["hidden"] = torch.ones(2)
    assert stepkeep.load(root).state["hidden"].tolist() == [1, 1]
    with pytest.raises(stepkeep.Error, match=r'state\["hidden"\].*cuda:77'):
        stepkeep.Run(root, 1, rng=False).__enter__()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_tensor_comes_back_on_its_device(resumed, root):
    tensor = torch.randn(300, 500, device="cuda", dtype=torch.bfloat16).T
    back = resumed({"t": tensor})["t"]
    assert (back.device, back.stride()) == (tensor.device, tensor.stride())
    assert torch.equal(back, tensor) and not stepkeep.load(root).state["t"].is_cuda


@pytest.mark.parametrize("left", [0, 40])
@pytest.mark.parametrize("as_artifact", [False, True])
def test_tensor_whose_storage_was_released_is_refused(root, left, as_artifact):
    tensor = torch.ones(1000)[4:]
    tensor.untyped_storage().resize_(left)
    with pytest.raises(stepkeep.Invalid, match="storage"), stepkeep.Run(root, 1) as run:
        for _ in run:
            (run.artifacts if as_artifact else run.state)["w"] = {"w": tensor}


def test_broken_invariant_of_the_package_is_not_blamed_on_the_caller():
    raw = stepkeep._native.RawTensor("U8", [1], [0], "cpu", b"x", None)
    raw.move_into(None, bytearray(1))
    with pytest.raises(stepkeep.InternalError, match="already taken; this is a bug in stepkeep"):
        raw.move_into(None, bytearray(1))
