"""Fails if Rust source files, or the folders of a crate, import one another in a circle.

A name is followed through re-exports to the file that defines it. Tests are left out, and so are
the re-exports themselves, which only give a folder its front door.
"""

import re
import sys
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

Name = tuple[str, ...]

# Serde's traits are recursive, and so are the types that implement them.
RECURSIVE = ("src/state/bridge/", "src/state/value.rs", "src/state/map.rs")
TEST_CODE = re.compile(r"^#\[cfg\(test\)\]\n(?:pub\S* )?mod \w+ \{$.*?^\}$", re.M | re.S)
NOISE = re.compile(r'//[^\n]*|r#".*?"#|\'\\?"\'|"(?:\\.|[^"\\])*"', re.S)
USE = re.compile(r"\b(pub(?:\([^)]*\))? )?use\s+([^;]+);")
INLINE_PATH = re.compile(r"\b(?:crate|super|self)(?:::\w+)+")


def leaves(tree: str) -> Iterator[tuple[Name, str]]:
    """Each path of a `use` tree, with the name that it binds."""
    stack: list[list[str]] = [[]]
    path: list[str] = []
    for token in [*re.findall(r"\w+|[{},*]", tree), ","]:
        if token == "{":
            stack.append(stack[-1] + path)
        elif token not in ",}":
            path.append(token)
            continue
        elif path:
            bound = path[-1]
            full = stack[-1] + (path[: path.index("as")] if "as" in path else path)
            full = full[:-1] if full[-1] == "self" else full
            yield tuple(full), full[-1] if bound == "self" else bound
        if token == "}":
            stack.pop()
        path = []


class Crate:
    def __init__(self, src: Path) -> None:
        self.files: dict[Name, Path] = {}
        self.bound: dict[Name, dict[str, Name]] = {}
        self.used: dict[Name, list[Name]] = {}
        for file in sorted(src.rglob("*.rs")):
            parts = file.relative_to(src).with_suffix("").parts
            if "tests" not in parts and parts != ("main",):
                self.read(parts[:-1] if parts[-1] in ("mod", "lib") else parts, file)

    def read(self, module: Name, file: Path) -> None:
        text = NOISE.sub("", TEST_CODE.sub("", file.read_text()))
        self.files[module], self.bound[module], self.used[module] = file, {}, []
        for public, tree in USE.findall(text):
            for path, name in leaves(tree):
                self.bound[module][name] = path
                if not public:
                    self.used[module].append(path)
        code = re.sub(r"pub\(in [^)]*\)", "", USE.sub("", text))
        self.used[module] += [tuple(path.split("::")) for path in INLINE_PATH.findall(code)]
        self.used[module] += [tuple(path) for path in re.findall(r"(?<!:)\b(\w+)::(\w+)", code)]

    def home(self, start: Name, path: Name) -> Name | None:
        """The module that defines what `path` names in the module `start`, if it is ours."""
        module = start
        for position, name in enumerate(path):
            if name in ("crate", "super", "self"):
                module = {"crate": (), "super": module[:-1], "self": module}[name]
            elif (*module, name) in self.files:
                module = (*module, name)
            elif (target := self.bound[module].get(name)) and target[0] != name:
                return self.home(module, target + path[position + 1 :])
            else:
                return module if position else None
        return None

    def imports(self) -> dict[str, set[str]]:
        graph: dict[str, set[str]] = {}
        for module, paths in self.used.items():
            homes = {self.home(module, path) for path in paths} - {module}
            graph[str(self.files[module])] = {str(self.files[h]) for h in homes if h is not None}
        return graph


def cycles(graph: dict[str, set[str]]) -> Iterator[list[str]]:
    for file in filter(lambda file: file.startswith(RECURSIVE), graph):
        graph[file] = {other for other in graph[file] if not other.startswith(RECURSIVE)}
    while True:
        try:
            TopologicalSorter(graph).prepare()
            return
        except CycleError as error:
            cycle = error.args[1]
            graph[cycle[1]].remove(cycle[0])
            yield cycle[::-1]


def by_folder(src: str, files: dict[str, set[str]]) -> dict[str, set[str]]:
    """The imports among the files and folders that lie straight in `src`."""
    top = {file: Path(file).relative_to(src).parts[0] for file in files}
    graph: dict[str, set[str]] = {name: set() for name in top.values()}
    for file, imported in files.items():
        graph[top[file]] |= {top[other] for other in imported} - {top[file]}
    return graph


def main() -> None:
    found = []
    for src in sys.argv[1:]:
        files = Crate(Path(src)).imports()
        for graph in (by_folder(src, files), files):
            found += [" imports ".join(cycle) for cycle in cycles(graph)]
    sys.exit("\n".join(found) or None)


if __name__ == "__main__":
    main()
