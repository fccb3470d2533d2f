"""Writes the manual's references, from the package's docstrings and from the command's help.

.venv/bin/python scripts/references.py   # after scripts/test, or scripts/test quick
"""

import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import griffe
from python_api import is_promised, parameters_of

PROJECT = Path(__file__).parents[1]
MODULES = ["testing", "llmcompressor", "autoround", "gptqmodel", "workers", "usage"]
NOTICE = "<!-- Written by scripts/references.py. Edit the code, and run that script. -->"


def python_api() -> Iterator[str]:
    package = griffe.load("stepkeep", search_paths=[PROJECT / "python"], allow_inspection=False)
    yield "# The Python API"
    yield (
        "[Your own loop](../how-to/own-loop.md) shows how these fit together, and "
        "[Settings](settings.md) says more about the keywords of `Run`."
    )
    for module in package, *(package[name] for name in MODULES):
        yield f"## `{module.path}`"
        members = [(str(name), module[str(name)]) for name in module.exports or []]
        # Errors come last, and `Run` first.
        members.sort(key=lambda item: ("._errors." in item[1].canonical_path, item[0] != "Run"))
        for name, member in members:
            if not member.is_module:
                yield f"### `{name}`"
                yield from _entry(name, member)


def _entry(name: str, member: griffe.Object | griffe.Alias) -> Iterator[str]:
    match member.final_target if isinstance(member, griffe.Alias) else member:
        case griffe.Class() as cls:
            inner = {key: item for key, item in cls.members.items() if is_promised(item)}
            made_by = inner.pop("__init__", None)
            if cls.path.startswith("stepkeep._errors."):
                yield f"Derives from {' and '.join(f'`{base}`' for base in cls.bases)}."
            elif made_by is not None and not _needs_private_type(made_by):
                yield f"`{_signature(name, made_by)}`"
            yield from _prose(cls)
            shown = [item for item in inner.values() if item.docstring and item.name[0] != "_"]
            if fields := [item for item in shown if item.is_attribute]:
                yield "Attributes:"
                yield _bullets((f"`{item.name}`", " ".join(_prose(item))) for item in fields)
            for method in (item for item in shown if item.is_function):
                yield f"**`{_signature(f'{name}.{method.name}', method)}`**"
                yield from _prose(method)
        case other:
            if other.is_function:
                yield f"`{_signature(name, other)}`"
            yield from _prose(other)


def _signature(name: str, member: griffe.Object | griffe.Alias) -> str:
    assert isinstance(member, griffe.Function)
    parameters = ", ".join(parameters_of(member))
    if member.parent is not None and member.parent.is_class:
        parameters = re.sub(r"^(self|cls)(, /)?(, |$)", "", parameters)
    return f"{name}({parameters})"


def _needs_private_type(constructor: griffe.Object | griffe.Alias) -> bool:
    assert isinstance(constructor, griffe.Function)
    needed = (p.annotation for p in constructor.parameters if p.default is None)
    return any(getattr(kind, "canonical_path", "").startswith("stepkeep._") for kind in needed)


def _prose(member: griffe.Object | griffe.Alias) -> Iterator[str]:
    if member.docstring is None:
        raise LookupError(f"{member.path} is public, and has no docstring")
    for section in member.docstring.parse("google", warnings=False):
        if isinstance(section, griffe.DocstringSectionText):
            yield section.value
        elif isinstance(section, griffe.DocstringSectionRaises):
            yield _bullets((f"Raises `{e.annotation}`", e.description) for e in section.value)
        elif isinstance(section, griffe.DocstringSectionReturns):
            yield _bullets(("Returns", item.description) for item in section.value)
        else:
            yield _bullets((f"`{item.name}`", item.description) for item in section.value)


def _bullets(items: Iterator[tuple[str, str]]) -> str:
    return "\n".join(f"- {term}: {' '.join(text.split())}" for term, text in items)


def command() -> Iterator[str]:
    yield "# The command"
    yield (
        "This is the help of `stepkeep` and of each subcommand. Every subcommand also takes "
        "`--json`. [Inspecting a run](../how-to/inspecting.md) shows how to use them."
    )
    yield f"```text\n{(overview := _help())}\n```"
    listed = overview.partition("Commands:\n")[2].partition("\n\n")[0]
    for name in re.findall(r"^  (?!help)(\w+)", listed, re.MULTILINE):
        own = re.sub(r"\n +(--json|-h, --help)\b.*(\n {10}.*|\n(?=\n +-))*", "", _help(name))
        yield f"## `stepkeep {name}`"
        yield f"```text\n{own.removesuffix('Options:').strip()}\n```"


def _help(*words: str) -> str:
    text = subprocess.check_output([sys.executable, "-m", "stepkeep", *words, "--help"], text=True)
    return "\n".join(line.rstrip() for line in text.strip().splitlines())


def pages() -> dict[Path, str]:
    parts = {"python-api.md": python_api(), "command.md": command()}
    folder = PROJECT / "docs" / "reference"
    texts = {folder / name: "\n\n".join([NOTICE, *page]) + "\n" for name, page in parts.items()}
    return {path: re.sub(r"docs/(\S+\.md)", r"[\1](../\1)", text) for path, text in texts.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
