"""The random generators that a program makes itself, as records of simpler values."""

import hashlib
import random
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from .._errors import Invalid
from .._tensors import numpy_backend, torch_backend

_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


def reduce(value: Any) -> tuple[str, object] | None:
    """The record's name and fields, if the value is a generator or a part of one."""
    if type(value) is random.Random:
        _refuse_global(value, vars(random)["_inst"])
        return "python.Random", value.getstate()
    if (torch := torch_backend.loaded()) is not None and type(value) is torch.Generator:
        on_devices = (*torch.cuda.default_generators, *torch.xpu.default_generators)
        _refuse_global(value, torch.default_generator, *on_devices)
        return "torch.Generator", (str(value.device), bytes(value.get_state().tolist()))
    name, numpy_random = type(value).__name__, sys.modules.get("numpy.random")
    if type(value) is not getattr(numpy_random, name, None):
        return None
    return _from_numpy(value, name, numpy_random)


def _from_numpy(value: Any, name: str, numpy_random: Any) -> tuple[str, object] | None:
    fields: object
    if name == "Generator":
        fields = value.bit_generator
    elif name == "RandomState":
        state = value.get_state(legacy=False)
        fields = value._bit_generator, state["has_gauss"], state["gauss"]
    elif name == "SeedSequence":
        fields = value.entropy, value.spawn_key, value.pool_size, value.n_children_spawned
    elif name in _BIT_GENERATORS:
        _refuse_global(value, numpy_random.get_bit_generator())
        fields = value.seed_seq, value.state
    else:
        return None
    return f"numpy.{name}", fields


def _refuse_global(value: object, *global_generators: object) -> None:
    if any(value is generator for generator in global_generators):
        raise Invalid(
            "it is a global generator, and would come back as a separate one; rng=True saves "
            "those, so leave it out, or make a generator of your own"
        )


def moved(device: str, state: bytes, target: str) -> tuple[str, bytes]:
    """The fields of a `torch.Generator` that goes on at `target`."""
    if device.partition(":")[0] == target.partition(":")[0]:
        return target, state
    # Each kind of device has its own algorithm. A seed from the state repeats no earlier draws.
    seed = int.from_bytes(hashlib.blake2b(state, digest_size=8).digest())
    generator = torch_backend.require().Generator(target).manual_seed(seed)
    return target, bytes(generator.get_state().tolist())


def _random(state: Any) -> object:
    generator = random.Random(0)
    generator.setstate(state)
    return generator


def _torch_generator(fields: Any) -> object:
    torch, (device, state) = torch_backend.require(), fields
    generator = torch.Generator(device)
    return generator.set_state(torch.tensor(list(state), dtype=torch.uint8, device="cpu"))


def _random_state(fields: Any) -> object:
    bits, has_gauss, gauss = fields
    generator = numpy_backend.require().random.RandomState(bits)
    generator.set_state(bits.state | {"has_gauss": has_gauss, "gauss": gauss})
    return generator


def _seed_sequence(fields: Any) -> object:
    entropy, key, size, spawned = fields
    kind = numpy_backend.require().random.SeedSequence
    return kind(entropy, spawn_key=key, pool_size=size, n_children_spawned=spawned)


def _bit_generator(name: str, fields: Any) -> object:
    numpy_random, (seeds, state) = numpy_backend.require().random, fields
    if seeds is None and name == "MT19937":
        # Only the legacy seeding makes one that has no seed sequence.
        bits = numpy_random.RandomState(0)._bit_generator
    else:
        bits = getattr(numpy_random, name)(seeds)
    bits.state = state
    return bits


DECODERS: dict[str, Callable[[Any], object]] = {
    "python.Random": _random,
    "torch.Generator": _torch_generator,
    "numpy.Generator": lambda bits: numpy_backend.require().random.Generator(bits),
    "numpy.RandomState": _random_state,
    "numpy.SeedSequence": _seed_sequence,
    **{f"numpy.{name}": partial(_bit_generator, name) for name in _BIT_GENERATORS},
}
