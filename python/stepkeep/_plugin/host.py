"""Finding and replacing a quantizer's seams."""

import importlib.metadata
import inspect
import pkgutil
from collections.abc import Iterable, Mapping
from typing import Any

import stepkeep


class Host:
    """A quantizer. Its seams are written `package.module:Class.name`."""

    def __init__(self, distribution: str, *, works: str) -> None:
        """`distribution` is its name for pip, and `works` the version that was tested."""
        self.distribution, self.works = distribution, works
        self._originals: dict[str, Any] = {}

    @property
    def version(self) -> str:
        try:
            return importlib.metadata.version(self.distribution)
        except importlib.metadata.PackageNotFoundError:
            raise self.refusal("it is not installed") from None

    @property
    def is_known(self) -> bool:
        """Whether the installed version differs from the tested one at most in its third number."""
        return self.version.split(".")[:2] == self.works.split(".")[:2]

    def find(self, seam: str, *, takes: Iterable[str] = ()) -> Any:
        """The host's own object at a seam, even while that is patched.

        Raises:
            stepkeep.Error: It is missing, or lacks one of the parameters that `takes` names.
        """
        try:
            found = self._originals.get(seam) or pkgutil.resolve_name(seam)
        except (ImportError, AttributeError) as error:
            raise self.refusal(f"{seam} is missing ({error})") from error
        if lacking := [name for name in takes if name not in inspect.signature(found).parameters]:
            raise self.refusal(f"{seam} does not take {', '.join(lacking)}")
        return found

    def patch(self, replacements: Mapping[str, object]) -> None:
        """Replaces these seams until `unpatch`, in place of those that it replaced before."""
        for seam in replacements:
            self.find(seam)
        self.unpatch()
        for seam, replacement in replacements.items():
            owner, name = _owner_and_name(seam)
            # Static, so that a staticmethod is put back as one.
            self._originals[seam] = inspect.getattr_static(owner, name)
            setattr(owner, name, replacement)

    def unpatch(self) -> None:
        while self._originals:
            seam, original = self._originals.popitem()
            setattr(*_owner_and_name(seam), original)

    def refusal(self, why: str) -> stepkeep.Error:
        """The error for a host that the plug-in cannot work with."""
        return stepkeep.Error(
            f"cannot run {self.distribution} on stepkeep: {why}; "
            f"{self.distribution} {self.works} is known to work "
            f"(pip install {self.distribution}=={self.works})"
        )


def _owner_and_name(seam: str) -> tuple[object, str]:
    module, _, path = seam.partition(":")
    owner, _, name = path.rpartition(".")
    return pkgutil.resolve_name(f"{module}:{owner}"), name
