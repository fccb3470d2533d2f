"""Records what the release promises into `fixtures/`, so that the tests need no git history.

Run it with the Python of `.venv`, in a clone that has the released commit. It builds that commit
under `target/`, and writes:

    fixtures/api/rust.rs        code that uses all of its Rust API
    fixtures/api/stepkeep/      stubs of its Python API
    fixtures/api/command.txt    the flags, exit codes and JSON fields of its command
    fixtures/release-VERSION/   roots and mirrors that it wrote, unless they are there already
"""

import importlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import python_api
import rust_api
import seaweed

RELEASE = "8194d17c829454033f4d72cbe9110372e3c916da"

_REPOSITORY = Path(__file__).resolve().parents[1]
_SOURCE = _REPOSITORY / "target" / "recording" / RELEASE
_API = _REPOSITORY / "fixtures" / "api"


def build() -> None:
    if not _SOURCE.exists():
        archive = subprocess.check_output(["git", "archive", RELEASE], cwd=_REPOSITORY)
        _SOURCE.mkdir(parents=True)
        subprocess.run(["tar", "-x"], input=archive, cwd=_SOURCE, check=True)
    cargo("build --locked -p stepkeep-python")
    native = _SOURCE / "target" / "debug" / "libstepkeep_native.so"
    shutil.copy(native, _SOURCE / "python" / "stepkeep" / "_native.abi3.so")


def cargo(words: str) -> None:
    # rustdoc's JSON is unstable. Setting this for only one call would compile everything twice.
    variables = {"CARGO_TARGET_DIR": "target", "RUSTC_BOOTSTRAP": "stepkeep"}
    subprocess.run(["cargo", *words.split()], cwd=_SOURCE, env=os.environ | variables, check=True)


def record_apis() -> None:
    unstable = "-Z unstable-options --output-format json --document-hidden-items"
    cargo(f"rustdoc --locked -p stepkeep --lib -- {unstable}")
    crate = json.loads((_SOURCE / "target" / "doc" / "stepkeep.json").read_text())
    shutil.rmtree(_API, ignore_errors=True)
    python_api.write_stubs(_SOURCE / "python", _API)
    (_API / "rust.rs").write_text(rust_api.uses(crate))


def record_behaviour(scratch: Path) -> None:
    """Runs the tests' jobs, in this process and in others, on the release's package."""
    folders = [str(_SOURCE / "python"), str(_REPOSITORY / "python" / "tests")]
    sys.path[:0] = folders
    stepkeep, mock_store, release_jobs, command_facts = map(
        importlib.import_module, ["stepkeep", "mock_store", "release_jobs", "command_facts"]
    )
    assert Path(str(stepkeep.__file__)).is_relative_to(_SOURCE)
    roots = _REPOSITORY / "fixtures" / f"release-{stepkeep.__version__}"
    for name in os.environ.keys() - seaweed.without_clouds().keys():
        del os.environ[name]
    with mock_store.S3() as server:
        os.environ.update(release_jobs.variables(server), PYTHONPATH=folders[0])
        if not roots.exists():
            (scratch / "roots").mkdir()
            release_jobs.write(scratch / "roots", server)
            # A journal has this machine's paths, and no resume reads it.
            shutil.copytree(scratch / "roots", roots, ignore=shutil.ignore_patterns("journal.*"))
        facts = command_facts.observe(scratch, roots / "ranks")
    # That a field is there goes without saying, if there is a fact about what it holds.
    implied = {fact[:n] for fact in facts for n, c in enumerate(fact) if c in " .["}
    lines = [fact for fact in sorted(facts) if fact not in implied or ": ." not in fact]
    (_API / "command.txt").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    build()
    record_apis()
    with tempfile.TemporaryDirectory() as folder:
        record_behaviour(Path(folder))
