"""The digests of a model's files.

A file counts by its SHA-256 where the hub gave one, and otherwise by stepkeep's fingerprint, which
uses all cores. A root may hold the other kind: the files were copied since, or an earlier release
began it.
"""

import hashlib
import json
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import compress
from pathlib import Path

import stepkeep

from .._plugin import hub_digest

_FINGERPRINT = "fingerprint:"


def digests(folder: Path) -> dict[str, str]:
    """The digest of each file that GPTQModel reads the model from."""
    if (index := folder / "model.safetensors.index.json").exists():
        shards = set(json.loads(index.read_bytes())["weight_map"].values())
    else:
        shards = {"model.safetensors"}
    if missing := sorted(name for name in shards if not (folder / name).is_file()):
        raise NotImplementedError(
            f"a checkpoint needs safetensors, and {folder} has no {missing[0]}; convert the model "
            "with save_pretrained first"
        )
    return {
        name: hub_digest(folder / name) or _fingerprint(folder / name)
        for name in ["config.json", *sorted(shards)]
    }


def same(folder: Path, differing: Mapping[str, tuple[str, str]]) -> list[str]:
    """Lists the unchanged files among those whose stored and current digests differ."""

    def is_same(name: str) -> bool:
        stored, current = differing[name]
        was_fingerprint = stored.startswith(_FINGERPRINT)
        if was_fingerprint == current.startswith(_FINGERPRINT):
            return False
        return stored == (_fingerprint if was_fingerprint else _sha256)(folder / name)

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return list(compress(differing, pool.map(is_same, differing)))


def _fingerprint(file: Path) -> str:
    return _FINGERPRINT + stepkeep.fingerprint(file)


def _sha256(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()
