"""What only the caller's code can bring back: hooks, objects, and its set-up's classes.

A record notes each as text, at a path. A resume checks that the model reads the same there.
"""

from collections.abc import Iterable

from ..detection.metadata import Simple
from ..detection.scan import Scan
from ..diagnostics import Difference
from ..model import tree
from .record import StepRecord

HOOKS = "<hooks>"
CLASS = "<class>"


def describe(scan: Scan, path: str) -> str | None:
    if (module := scan.modules.get(tree.parent(path))) is None:
        return None
    if (name := tree.leaf(path)) == CLASS:
        return tree.leaf(module.cls)
    if name == HOOKS:
        return ", ".join(name for name, _ in module.hooks) or None
    if name not in module.attributes:
        return None
    return value.text if type(value := module.attributes[name]) is Simple else repr(value)


def expected(records: Iterable[StepRecord]) -> dict[str, str | None]:
    texts: dict[str, str | None] = {}
    for record in records:
        for path in (*record.entries, *(tree.join(owner, CLASS) for owner in record.classes)):
            texts.pop(path, None)
        texts.update(record.remade)
    return texts


def differences(texts: dict[str, str | None], live: Scan) -> list[Difference]:
    return [
        (path, text, has)
        for path, text in texts.items()
        if (has := describe(live, path)) != text
        and (tree.parent(path) in live.modules or tree.leaf(path) == CLASS)
    ]
