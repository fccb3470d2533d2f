"""The package's files: they import one another in no circle, and old pickles still find them."""

import ast
import graphlib
import pickle
from importlib.util import resolve_name
from pathlib import Path

import stepkeep

PACKAGE = Path(stepkeep.__file__).parent


def dotted(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)


FILES = {dotted(file).removesuffix(".__init__"): file for file in PACKAGE.rglob("*.py")}
FILES["stepkeep._native"] = PACKAGE / "_native.pyi"


def imports_of(file):
    """Also those inside functions and under `TYPE_CHECKING`."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), dotted(file.parent))
            for alias in node.names:
                yield module if (module := f"{source}.{alias.name}") in FILES else source


def test_no_files_import_one_another_in_a_circle():
    graph = {name: FILES.keys() & imports_of(file) for name, file in FILES.items()}
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert {"stepkeep._native", "stepkeep._loop.attempt"} <= graph["stepkeep._loop.run"]
    assert order.index("stepkeep._loop.run") < order.index("stepkeep")


def test_classes_are_where_the_first_release_pickled_them():
    modules = {"Step": "_steps", "Event": "_events", "Frozen": "_artifacts"}
    for name, module in modules.items():
        assert pickle.loads(f"cstepkeep.{module}\n{name}\n.".encode()) is getattr(stepkeep, name)
