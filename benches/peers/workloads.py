"""The shapes of the jobs. Every step commits, and the last two generations are kept."""

from dataclasses import dataclass, replace
from typing import Self

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
KEEP_LAST = 2


@dataclass(frozen=True, kw_only=True)
class Workload:
    steps: int
    state_bytes: int
    """The continuation, as bf16 tensors."""
    state_tensors: int = 16
    state_changes: bool = True
    replaces_state: bool = False
    """Whether a step makes new tensors, and does not write into the old ones."""
    artifacts: int = 0
    """How many each step adds."""
    artifact_bytes: int = 0
    artifact_tensors: int = 1
    file_bytes: int = 0
    """An artifact that the first step gives as a file."""
    staging_bytes: int | None = None

    @property
    def step_bytes(self) -> int:
        """What is new in a step that changes the continuation."""
        return self.state_bytes + self.artifacts * self.artifact_bytes

    def scaled(self, factor: float) -> Self:
        """The same steps with less data: fewer artifacts if there are many, else smaller ones."""

        def size(full: int) -> int:
            return max(4 * KIB, int(full * factor)) if full else 0

        many = self.artifacts > 1
        return replace(
            self,
            state_bytes=size(self.state_bytes),
            artifacts=max(2, round(self.artifacts * factor)) if many else self.artifacts,
            artifact_bytes=self.artifact_bytes if many else size(self.artifact_bytes),
            file_bytes=size(self.file_bytes),
            staging_bytes=self.staging_bytes and size(self.staging_bytes),
        )

    def __str__(self) -> str:
        changes = "changes in place" if self.state_changes else "never changes"
        changes = "is replaced by each step" if self.replaces_state else changes
        text = f"{self.steps} steps. The continuation has {in_units(self.state_bytes)}"
        text += f" and {changes}."
        if self.artifacts:
            count = f"{self.artifacts} artifacts" if self.artifacts > 1 else "an artifact"
            text += f" Each step adds {count} of {in_units(self.artifact_bytes)}."
        if self.file_bytes:
            text += f" The first step adds a file of {in_units(self.file_bytes)}."
        if self.staging_bytes:
            text += f" The staging budget is {in_units(self.staging_bytes)}."
        return text


def in_units(size: float) -> str:
    for name, unit in (("GiB", GIB), ("MiB", MIB), ("KiB", KIB)):
        if size >= unit:
            return f"{size / unit:.1f}".removesuffix(".0") + f" {name}"
    return f"{size:.0f} B"


DENSE = Workload(
    steps=32, state_bytes=64 * MIB, artifacts=1, artifact_bytes=24 * MIB, artifact_tensors=7
)
EXPERTS = Workload(steps=20, state_bytes=256 * KIB, artifacts=500, artifact_bytes=32 * KIB)
DENSE_LONG = replace(DENSE.scaled(0.1), steps=10 * DENSE.steps)
EXPERTS_LONG = replace(EXPERTS, steps=10 * EXPERTS.steps)
OVER_BUDGET = Workload(steps=8, state_bytes=256 * MIB, staging_bytes=64 * MIB)
UNCHANGED = Workload(steps=4, state_bytes=DENSE.state_bytes, state_changes=False)
# Two steps, because the last one never commits in the background.
LARGE_FILE = Workload(steps=2, state_bytes=256 * KIB, file_bytes=8 * GIB)
# The fifth step is not counted: it ends the run, and so its commit blocks in every mode.
LARGE = Workload(
    steps=5,
    state_bytes=6 * GIB,
    state_tensors=256,
    replaces_state=True,
    artifacts=1,
    artifact_bytes=128 * MIB,
)
