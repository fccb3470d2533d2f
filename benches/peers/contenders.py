"""Who is measured. To add one, define it here and put it in a section."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace


@dataclass(frozen=True, kw_only=True)
class Contender:
    name: str
    label: str
    saver: str = ""
    """As `module.Class`, in `savers`."""
    options: Mapping[str, object] = field(default_factory=dict)
    """The saver's keywords. They travel as JSON."""
    floor: str = ""
    """In place of a saver: a floor of `benches/floors.rs`."""
    background: bool = False
    server: bool = False
    """Whether an S3 server runs beside its trial."""
    verifies: bool = False
    """Whether a resume checks every byte. Only such resumes are timed."""
    cold_readers: tuple[str, ...] = ()
    """The readers of `cold_resume.py` that can read its root."""
    checksums: str
    fsyncs: str


STEPKEEP = Contender(
    name="stepkeep",
    label="stepkeep, blocking",
    saver="stepkeep.Stepkeep",
    options={"background": False},
    verifies=True,
    cold_readers=("stepkeep",),
    checksums="BLAKE3",
    fsyncs="files and folders",
)
STEPKEEP_BACKGROUND = replace(
    STEPKEEP,
    name="stepkeep-background",
    label="stepkeep, background",
    options={"background": True},
    background=True,
)
STEPKEEP_BORROWING = replace(
    STEPKEEP_BACKGROUND,
    name="stepkeep-borrowing",
    label="stepkeep, background, borrowing",
    options={"snapshot": "borrow"},
)
STEPKEEP_UNWATCHED = replace(
    STEPKEEP,
    name="stepkeep-unwatched",
    label="stepkeep, blocking, watching off",
    options={"background": False, "watch": False},
)
PAUSING = [
    replace(
        ours,
        name=f"{ours.name}-{kind}",
        label=f"{ours.label}, {kind}",
        saver="stepkeep.Pausing",
        options={**ours.options, "mirrors": kind == "mirrored"},
        # For both, since its start uses up the memory that a virtual machine has ready, which
        # slows the first commit with or without a mirror.
        server=True,
    )
    for ours in (STEPKEEP, STEPKEEP_BACKGROUND)
    for kind in ("unmirrored", "mirrored")
]
"""For each mode: without a mirror, and then with one."""
DURABLE_FLOOR = Contender(
    name="durable-floor",
    label="floor: direct I/O and BLAKE3",
    floor="durable",
    checksums="BLAKE3",
    fsyncs="files and folders",
)
COPY_FLOOR = Contender(
    name="copy-floor",
    label="floor: a copy on one thread",
    floor="copy",
    background=True,
    checksums="no",
    fsyncs="writes nothing",
)
HAND_ROLLED = Contender(
    name="hand-rolled",
    label="hand-rolled, a file per step",
    saver="hand_rolled.HandRolled",
    cold_readers=("hand", "bare"),
    checksums="no",
    fsyncs="files and folders",
)
HAND_ROLLED_FILES = replace(
    HAND_ROLLED,
    name="hand-rolled-files",
    label="hand-rolled, a file per artifact",
    options={"file_per_artifact": True},
)
GPTQMODEL = Contender(
    name="gptqmodel",
    label="GPTQModel",
    saver="gptqmodel.GptqModel",
    verifies=True,
    checksums="SHA-256",
    fsyncs="files and folders",
)
TORCH_SAVE = Contender(
    name="torch-save",
    label="torch.save",
    saver="torch.TorchSave",
    checksums="no (loading ignores its CRC-32, so that is off)",
    fsyncs="files and folders, by our loop",
)
DCP = Contender(
    name="dcp",
    label="torch DCP, blocking",
    saver="torch.Distributed",
    checksums="no (its threads write a CRC-32, which loading ignores)",
    fsyncs="files, but no folder",
)
DCP_ASYNC = replace(
    DCP, name="dcp-async", label="torch DCP, async", saver="torch.DistributedAsync", background=True
)
DCP_ASYNC_TUNED = replace(
    DCP_ASYNC,
    name="dcp-async-tuned",
    label="torch DCP, async, reusing its copies",
    options={"keep_stager": True},
)
ORBAX = Contender(
    name="orbax",
    label="Orbax, blocking",
    saver="orbax.Orbax",
    options={"background": False, "copies": False},
    checksums="not of the arrays",
    fsyncs="the arrays, but not the final rename",
)
ORBAX_ASYNC = replace(
    ORBAX,
    name="orbax-async",
    label="Orbax, async",
    options={"background": True, "copies": True},
    background=True,
)
ORBAX_ASYNC_TUNED = replace(
    ORBAX_ASYNC,
    name="orbax-async-tuned",
    label="Orbax, async, copying only the state",
    options={"background": True, "copies": False},
)

DEFAULT_ASYNC_PEERS = (DCP_ASYNC, ORBAX_ASYNC)
"""They stage a commit as they do out of the box."""
ASYNC_PEERS = (ORBAX_ASYNC_TUNED, DCP_ASYNC_TUNED, *DEFAULT_ASYNC_PEERS)
TUNING = (STEPKEEP, STEPKEEP_BACKGROUND, HAND_ROLLED, DURABLE_FLOOR, COPY_FLOOR)
