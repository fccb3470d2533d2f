"""Trying the decoders of registered types, so that a broken one is found before a resume."""

from collections.abc import Iterable

from .._errors import Error, Invalid, warn
from .._key_path import describe, refuse, type_name
from .._tensors import torch_backend
from . import global_rng, registry
from .decode import decode
from .encode import Sample, encode

_MAX_COPY_BYTES = 1 << 30
"""A decoder may change what it is given, so it gets a copy. A larger one could end the job."""


class DecoderCheck:
    def __init__(self) -> None:
        self._passed: set[type] = set()

    def run(self, samples: Iterable[Sample]) -> None:
        """Tries each type once."""
        for sample in samples:
            if type(sample.value) not in self._passed and _try(sample):
                self._passed.add(type(sample.value))


def _try(sample: Sample) -> bool:
    """Decodes a copy of the sample. Returns False if there is too little memory for that."""
    registered = registry.by_name[registry.by_type[type(sample.value)].name]
    if registered.only_assigns:
        try:
            registered.decode(sample.fields)
        except Exception as error:
            raise refuse(sample.where, f"cannot be restored: {error}") from error
        return True
    if sample.size > _MAX_COPY_BYTES:
        return False
    torch_backend.synchronize()
    # A decoder that builds a module draws numbers, which a straight run would not have drawn here.
    generators = global_rng.capture()
    try:
        decoded = decode(encode(sample.value, sample.where, warns=False), sample.where)
    except Error as error:
        if _lacks_memory(error):
            return False
        raise Invalid(f"{error} (a resume would fail, so its decoder was tried now)") from error
    finally:
        global_rng.restore(generators)
    if not isinstance(decoded, registered.cls):
        warn(
            f"{describe(sample.where)} is a {type_name(sample.value)}, but after a resume it "
            f"will be the {type_name(decoded)} that the decoder of {registered.name!r} returns"
        )
    return True


def _lacks_memory(error: BaseException | None) -> bool:
    torch = torch_backend.loaded()
    kinds = MemoryError if torch is None else (MemoryError, torch.cuda.OutOfMemoryError)
    return error is not None and (isinstance(error, kinds) or _lacks_memory(error.__cause__))
