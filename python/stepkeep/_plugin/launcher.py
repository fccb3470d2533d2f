"""`python -m stepkeep.PLUGIN ROOT script.py ARGS`: a plug-in for a script that is not edited."""

import argparse
import ast
import importlib
import importlib.util
import inspect
import os
import re
import runpy
import sys
import warnings
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import stepkeep

from .jobs import SET_BY_PLUGINS, absolute, check_keywords


def launch(plugin: str, host_package: str, *, host_command: str | None = None) -> None:
    """Runs the script or module that `sys.argv` names, with the module `plugin` installed.

    It is installed when the script imports `host_package`, and not before, since scripts set
    variables such as `HF_HOME` and `CUDA_VISIBLE_DEVICES` ahead of their imports. If an option
    follows the root, the module `host_command` runs with the arguments.
    """
    parser = _parser(plugin)
    keywords = vars(parser.parse_args(sys.argv[1 : (end := _end_of_ours(sys.argv))]))
    root, program = keywords.pop("root"), sys.argv[end:]
    if host_command and program and program[0].startswith("-") and program[0] != "-m":
        program = ["-m", host_command, *program]
    if program in ([], ["-m"]):
        parser.error("give a script, or -m and a module, after the root")
    if program[0] != "-m" and not os.path.exists(program[0]):
        parser.error(f"there is no script {program[0]}; stepkeep's options come before the root")
    # Only the outermost package, which is found without being imported.
    if program[0] == "-m" and not (
        (package := program[1].partition(".")[0]) and importlib.util.find_spec(package)
    ):
        parser.error(f"there is no module {package!r}; check its name, or install it")
    try:
        root = absolute(root)
        check_keywords({k: v for k, v in keywords.items() if k != "allow_unknown"}, SET_BY_PLUGINS)
    except stepkeep.Invalid as error:
        parser.error(str(error))

    # Imported by name: if it is also `__main__`, the script would get a second copy.
    install = importlib.import_module(plugin).install
    hook = _AfterImport(host_package, lambda: install(root, **keywords))
    _run(program)
    if hook.is_waiting:
        message = f"the script never imported {host_package}, so stepkeep saved nothing"
        warnings.warn(message, stepkeep.RunWarning, stacklevel=1)


def _parser(plugin: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=f"python -m {plugin}",
        usage="%(prog)s [--KEYWORD VALUE]... ROOT (SCRIPT | -m MODULE) [ARGUMENT]...",
        description="Runs a script unchanged, and saves a checkpoint after every layer. After a "
        "kill, run the same command again to resume. These options come before ROOT, and are "
        "the keywords of stepkeep.Run. A VALUE is a Python literal, such as 3 or False, or text.",
        epilog="Example: %(prog)s --interval 10m ckpt quantize.py --model my-model",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument("root", metavar="ROOT", help="The folder that holds the checkpoints.")
    unknown = "Tries a version or an option that stepkeep has not tested."
    parser.add_argument("--allow-unknown", action="store_true", help=unknown)
    doc = (inspect.getdoc(stepkeep.Run) or "").replace("%", "%%").replace("`", "")
    helps = dict(re.findall(r"^    (\w+): (.*(?:\n {8}.*)*)", doc, re.MULTILINE))
    for name in inspect.signature(stepkeep.Run).parameters:
        if name not in ("root", "group", "on_event", *SET_BY_PLUGINS):
            flag = f"--{name.replace('_', '-')}"
            parser.add_argument(flag, type=_value, metavar="VALUE", help=helps.get(name))
    return parser


def _end_of_ours(words: list[str]) -> int:
    """The position after the root. argparse would read the script's options as ours."""
    position = 1
    while position < len(words) and (word := words[position]).startswith("-"):
        position += 1 if "=" in word or word == "--allow-unknown" else 2
    return position + 1


def _value(text: str) -> object:
    """A Python literal, or else the text."""
    try:
        return ast.literal_eval(text)
    except (SyntaxError, TypeError, ValueError):
        return text


def _run(program: list[str]) -> None:
    if program[0] == "-m":
        sys.argv[:] = program[1:]
        runpy.run_module(program[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv[:] = program
        if not sys.flags.safe_path:
            sys.path[0] = os.path.dirname(os.path.realpath(program[0]))
        runpy.run_path(program[0], run_name="__main__")


class _AfterImport:
    """Calls a function once a package has been imported."""

    def __init__(self, package: str, then: Callable[[], object]) -> None:
        self._package, self._then = package, then
        self._is_looking = False
        if package in sys.modules:
            then()
        else:
            sys.meta_path.insert(0, self)

    @property
    def is_waiting(self) -> bool:
        return self in sys.meta_path

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if name != self._package or self._is_looking:
            return None
        self._is_looking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_looking = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            # Only this removes the hook: libraries also look for a package without importing it.
            def execute_then_call(module: ModuleType) -> None:
                execute(module)
                if self.is_waiting:
                    sys.meta_path.remove(self)
                    self._then()

            vars(spec.loader)["exec_module"] = execute_then_call
        return spec
