"""The hardware, the versions, and the state of the disk."""

import os
import platform
import subprocess
import time
from importlib.metadata import version
from pathlib import Path

from .probes import kib_field
from .workloads import in_units

_PACKAGES = ("stepkeep", "GPTQModel", "torch", "orbax-checkpoint", "jax", "safetensors")
_IN_FLIGHT, _DISCARDED = 8, 13
"""Columns of a block device's `stat`."""
_SETTLE_LIMIT_S = 60


def describe(folder: Path) -> dict[str, str]:
    rows = (row.partition(":") for row in Path("/proc/cpuinfo").read_text().splitlines())
    cpu = next((name.strip() for key, _, name in rows if "model name" in key), platform.machine())
    memory = in_units(kib_field("/proc/meminfo", "MemTotal"))
    mount = _output("findmnt", "--noheadings", "--output=FSTYPE,OPTIONS", f"--target={folder}")
    kind, _, options = mount.splitlines()[-1].partition(" ")
    discard = ", mounted with discard" if "discard" in options.strip().split(",") else ""
    disk = Path(_output("findmnt", "--noheadings", "--output=SOURCE", f"--target={folder}")).name
    journal = Path("/sys/fs/ext4", disk, "journal_task")
    if journal.exists() and "none" in journal.read_text():
        kind += " with no journal"
    packages = ", ".join(f"{name} {version(name)}" for name in _PACKAGES)
    return {
        "hardware": f"{len(os.sched_getaffinity(0))} cores of {cpu}, {memory} of memory",
        "system": f"Linux {platform.release()}, {kind}{discard}",
        "versions": f"Python {platform.python_version()}, {packages}",
        "checkout": _output("git", "describe", "--always", "--dirty"),
    }


def _output(*command: str) -> str:
    here = Path(__file__).parent
    try:
        return subprocess.check_output(command, cwd=here, text=True, timeout=30).strip()
    except (OSError, subprocess.SubprocessError):
        return "unknown"


def settle(folder: Path, quiet_s: float) -> None:
    """Waits until the disk has done what earlier trials left it.

    Syncing is not enough: the discards of deleted files may be sent later.
    """
    os.sync()
    deadline = time.monotonic() + _SETTLE_LIMIT_S
    while time.monotonic() < deadline:
        _, before = _activity(folder)
        time.sleep(quiet_s)
        if _activity(folder) == (0, before):
            return


def _activity(folder: Path) -> tuple[int, int]:
    """The requests in flight and the sectors discarded. Zeros where there is no block device."""
    device = folder.stat().st_dev
    try:
        stat = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}/stat").read_text()
        return int(stat.split()[_IN_FLIGHT]), int(stat.split()[_DISCARDED])
    except (OSError, IndexError):
        return 0, 0


def drop_from_cache(root: Path) -> None:
    os.sync()
    for path in filter(Path.is_file, root.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
