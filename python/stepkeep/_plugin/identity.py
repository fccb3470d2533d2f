"""Digests of a job's model and calibration data."""

import hashlib
import importlib
import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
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


def loaded_identity(model: Any) -> dict[str, Any]:
    """What a script may have set after loading, and no weight shows.

    That is the `config`, and under `modules` a digest for each name of a numeric attribute or of a
    buffer that is not persistent, such as `top_k` and `inv_freq`.
    """
    config: Any = getattr(model, "config", None)
    if hasattr(config, "to_dict"):
        config = config.to_dict() | {"attention": config._attn_implementation}
        config |= {"_name_or_path": None, "transformers_version": None}
    values: dict[str, list[object]] = defaultdict(list)
    linear = importlib.import_module("torch").nn.Linear
    for module in model.modules():
        # Quantizers leave their notes on these.
        if type(module) is not linear:
            for name, value in vars(module).items():
                if isinstance(value, int | float) and not name.startswith("_"):
                    values[name].append(value)
            for name in module._non_persistent_buffers_set:
                values[name].append(getattr(module, name, None))
    return {
        "config": json.loads(json.dumps(config, default=as_text)),
        "modules": {name: data_digest(values[name]) for name in sorted(values)},
    }


def as_text(value: Any) -> object:
    """For `json.dumps`: what stands for an option that is no JSON, the same in every attempt."""
    if isinstance(value, set | frozenset):
        return sorted(value)
    if hasattr(value, "__qualname__"):
        return full_name(value)
    # What a callable object prints is its address, or a whole tokenizer.
    return full_name(type(value)) if callable(value) or " at 0x" in str(value) else str(value)


def full_name(thing: Any) -> str:
    return f"{thing.__module__}.{thing.__qualname__}"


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

    An iterator is used up. Large tensors are hashed on all cores.

    Raises:
        stepkeep.Invalid: It holds something else.
    """
    digest = hashlib.sha256()
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for part in _parts(data, pool.map):
            digest.update(len(part).to_bytes(8) + part)
    return digest.hexdigest()


def _parts(value: Any, spread: Callable[..., Iterable[bytes]]) -> Iterator[bytes]:
    torch = importlib.import_module("torch")
    if isinstance(value, _SCALARS) or (type(value) is list and {*map(type, value)} <= {*_SCALARS}):
        yield json.dumps(value).encode()
    elif isinstance(value, bytes):
        yield from (b"bytes", value)
    elif isinstance(value, torch.Tensor):
        yield f"{value.dtype} {list(value.shape)}".encode()
        if not value.is_meta:
            flat = value.detach().cpu().to_dense().contiguous().view(-1)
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
    elif isinstance(value, Iterable):
        yield b"begin"
        for row in value:
            yield from _parts(row, spread)
        yield b"end"
    else:
        raise stepkeep.Invalid(
            f"the calibration data holds a {type(value).__name__}, which stepkeep cannot compare "
            "between attempts; give it as tensors, arrays, text or numbers"
        )


def _sha256(piece: Any) -> bytes:
    return hashlib.sha256(piece.numpy()).digest()
