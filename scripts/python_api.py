"""Writes a package's public API as stubs, for griffe to compare later code with."""

from collections.abc import Iterator
from pathlib import Path

import griffe

Kind = griffe.ParameterKind


def write_stubs(source: Path, folder: Path) -> None:
    """Reads the package `stepkeep` in `source`, and writes one of stubs into `folder`."""
    package = griffe.load("stepkeep", search_paths=[source], allow_inspection=False)
    assert isinstance(package, griffe.Module)
    _module(package, folder / "stepkeep")


def _module(module: griffe.Module, path: Path) -> None:
    inner = [m for m in module.members.values() if not m.is_alias and m.is_module and m.is_public]
    for member in inner:
        assert isinstance(member, griffe.Module)
        _module(member, path / member.name)
    names = [str(name) for name in module.exports or []]
    names += ["__version__"] * ("__version__" in module.members)
    lines = [f"__all__ = {names}"]
    for name in names:
        lines += _member(name, module[name])
    file = path / "__init__.pyi" if inner else path.with_suffix(".pyi")
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("\n".join(lines) + "\n")


def _member(name: str, member: griffe.Object | griffe.Alias) -> Iterator[str]:
    match member.final_target if isinstance(member, griffe.Alias) else member:
        case griffe.Function() as function:
            yield f"def {name}({', '.join(parameters_of(function))}): ..."
        case griffe.Attribute():
            yield f"{name}: object"
        case griffe.Class() as cls:
            bases = [str(base).partition("[")[0] for base in cls.bases]
            bases = [base for base in bases if not base.startswith("_")]
            yield f"class {name}({', '.join(bases)}):".replace("()", "")
            public = [item for item in cls.all_members.items() if is_promised(item[1])]
            yield from [f"    {line}" for item in public for line in _member(*item)] or ["    ..."]


def is_promised(member: griffe.Object | griffe.Alias) -> bool:
    """A constructor that takes something private is for stepkeep's own use."""
    if isinstance(member, griffe.Function) and member.name == "__init__":
        parts = [str(part) for p in member.parameters for part in (p.name, p.annotation)]
        return not any(part.startswith("_") for part in parts)
    return member.is_public and member.name != "__slots__"


def parameters_of(function: griffe.Function) -> Iterator[str]:
    before = None
    for parameter in function.parameters:
        kind = parameter.kind
        if before == Kind.positional_only != kind:
            yield "/"
        if kind == Kind.keyword_only and before not in (kind, Kind.var_positional):
            yield "*"
        if kind in (Kind.var_positional, Kind.var_keyword):
            yield ("*" if kind == Kind.var_positional else "**") + parameter.name
        else:
            yield parameter.name + (f"={parameter.default}" if parameter.default else "")
        before = kind
    if before == Kind.positional_only:
        yield "/"
