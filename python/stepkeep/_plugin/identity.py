"""Digests of a job's source weights and calibration data."""

import hashlib
import importlib
import json
import os
import random
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import stepkeep

_WEIGHT_FILES = ("*.safetensors", "*.bin", "*.gguf")
"""In the order in which transformers prefers them."""
_SHA256 = re.compile("[0-9a-f]{64}")
_SCALARS = (type(None), bool, int, float, str)
_PIECE_BYTES = 16 << 20


def weights_identity(model: Any) -> str:
    """A digest of the files that a transformers model came from, or else of its tensors.

    The hub's digests stand for files that were downloaded, and other files are hashed on all cores.
    The files say nothing of changes since loading: `Run.track` with `strict=True` notices those.
    """
    digests = {_files_digest(folder) for folder in _source_folders(model)} - {None}
    # A model does not say which revision it is, so the cache must have only one set of weights.
    if len(digests) == 1:
        return str(digests.pop())
    # Module by module, since an offloader loads whatever is read.
    return data_digest(
        [
            name,
            dict(module.named_parameters(recurse=False)),
            dict(module.named_buffers(recurse=False)),
        ]
        for name, module in model.named_modules()
    )


def _source_folders(model: Any) -> list[Path]:
    if not (name := getattr(getattr(model, "config", None), "name_or_path", None)):
        return []
    if os.path.isdir(name):
        return [Path(name)]
    cache = importlib.import_module("huggingface_hub.constants").HF_HUB_CACHE
    return list(Path(cache, "--".join(["models", *name.split("/")])).glob("snapshots/*"))


def _files_digest(folder: Path) -> str | None:
    for pattern in _WEIGHT_FILES:
        if files := sorted(folder.glob(pattern)):
            return data_digest([hub_digest(file) or stepkeep.fingerprint(file) for file in files])
    return None


def hub_digest(file: Path) -> str | None:
    """The SHA-256 that the hub gave for a file, if it has not been written since."""
    if file.is_symlink():
        blob = file.parent / file.readlink()
        return blob.name if blob.parent.name == "blobs" and _SHA256.fullmatch(blob.name) else None
    # A download into a folder of one's own notes the commit, the digest and the time.
    try:
        note = file.parent / ".cache/huggingface/download" / f"{file.name}.metadata"
        _, digest, downloaded = note.read_text().split()
        is_current = file.stat().st_ctime <= float(downloaded)
    except (OSError, ValueError):
        return None
    return digest if is_current and _SHA256.fullmatch(digest) else None


def data_digest(data: object) -> str:
    """A digest of tensors, arrays, images, text and numbers, in any nesting of collections.

    A data set counts by its rows. An iterator is used up. Large tensors are hashed on all cores.

    Raises:
        stepkeep.Invalid: It holds something else.
    """
    digest = hashlib.sha256()
    with _fixed_draws(), ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for part in _parts(data, pool.map):
            digest.update(len(part).to_bytes(8) + part)
    return digest.hexdigest()


@contextmanager
def _fixed_draws() -> Iterator[None]:
    """A data set may crop at random. That must change neither its digest nor the script's draws."""
    torch, numpy_random = map(importlib.import_module, ("torch", "numpy.random"))
    states = random.getstate(), numpy_random.get_state(legacy=False), torch.get_rng_state()
    try:
        for seed in (random.seed, numpy_random.seed, torch.default_generator.manual_seed):
            seed(0)
        yield
    finally:
        random.setstate(states[0])
        numpy_random.set_state(states[1])
        torch.set_rng_state(states[2])


def _parts(value: Any, spread: Callable[..., Iterable[bytes]]) -> Iterator[bytes]:
    torch = importlib.import_module("torch")
    if isinstance(value, _SCALARS) or (type(value) is list and {*map(type, value)} <= {*_SCALARS}):
        yield json.dumps(value).encode()
    elif isinstance(value, bytes):
        yield from (b"bytes", value)
    elif isinstance(value, torch.Tensor):
        yield f"{value.dtype} {list(value.shape)}".encode()
        if not value.is_meta:
            flat = value.detach().cpu().contiguous().view(-1)
            pieces = flat.view(torch.uint8).split(_PIECE_BYTES) if flat.numel() else ()
            yield from (spread if len(pieces) > 1 else map)(_sha256, pieces)
    elif hasattr(value, "__array_interface__"):
        array = importlib.import_module("numpy").asarray(value)
        yield f"{array.dtype} {list(array.shape)}".encode()
        yield from _parts(array.tolist() if array.dtype.hasobject else array.tobytes(), spread)
    elif isinstance(value, Mapping):
        yield b"map"
        yield from _parts(value.items(), spread)
    elif isinstance(value, set | frozenset):
        yield from _parts(sorted(value), spread)
    elif (rows := _rows(value)) is not None:
        yield b"begin"
        for row in rows:
            yield from _parts(row, spread)
        yield b"end"
    else:
        raise stepkeep.Invalid(
            f"the calibration data holds a {type(value).__name__}, which stepkeep cannot compare "
            "between attempts; give it as tensors, arrays, text or numbers"
        )


def _rows(value: Any) -> Iterable[object] | None:
    if isinstance(value, Iterable):
        return value
    # torch's data sets can only be indexed.
    is_indexed = hasattr(value, "__len__") and hasattr(value, "__getitem__")
    return (value[row] for row in range(len(value))) if is_indexed else None


def _sha256(piece: Any) -> bytes:
    return hashlib.sha256(piece.numpy()).digest()
