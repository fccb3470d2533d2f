"""The manual: its examples run, its links lead somewhere, and its references follow the code.

The examples of a page run in order, in one folder:

- A block whose first comment begins with `# Needs` is not run.
- A Python block that begins with `# name.py` is saved under that name. Any other is run.
- An `sh` block is run. So are the `$` lines of a `console` block, whose other lines must be in the
  output, in that order. Numbers may differ there, and `...` stands for any text.
"""

import ast
import os
import re
import subprocess
import sys
import tomllib
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import references
import stepkeep
from markdown_it import MarkdownIt
from packaging.requirements import Requirement

PROJECT = Path(__file__).parents[2]
README = PROJECT / "README.md"
TUTORIAL = PROJECT / "docs/getting-started/tutorial.md"
RECIPES = PROJECT / "docs/how-to/recipes.md"
MANUAL = sorted(PROJECT.glob("docs/**/*.md"))
PAGES = [README, PROJECT / "CONTRIBUTING.md", PROJECT / "fixtures/README.md", *MANUAL]


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def blocks(page):
    return [(token.info, token.content) for token in tokens(page) if token.type == "fence"]


def links(page):
    inline = (child for token in tokens(page) for child in token.children or [])
    targets = (token.attrGet("href") or token.attrGet("src") for token in inline)
    for link in map(urlsplit, filter(None, targets)):
        if not link.scheme:
            yield (page.parent / link.path).resolve() if link.path else page, link.fragment


def anchors(page):
    found = tokens(page)
    titles = (found[at + 1].content for at, t in enumerate(found) if t.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def execute(folder, *program):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.run(program, cwd=folder, env=os.environ | {"PATH": path}, **output)


def check_transcript(transcript, output):
    remaining = iter(output.splitlines())
    for line in transcript:
        pattern = re.escape("".join(line.split())).replace(r"\.\.\.", ".*")
        pattern = re.sub(r"(\d|\\[.,])*\d", r"[\\d.,]+", pattern)
        is_there = any(re.fullmatch(pattern, "".join(real.split())) for real in remaining)
        assert is_there, f"the page has {line!r}, but the output is:\n{output[-4000:]}"


def run_examples(examples, folder):
    """Returns how many it ran."""
    count = 0
    for language, code in examples:
        if language in ("text", "yaml") or re.match(r"(#!.*\n)?# Needs ", code):
            continue
        if saved := re.match(r"# (\w+\.py)\n", code):
            (folder / saved[1]).write_text(code)
            continue
        transcript = []
        if language == "console":
            transcript = [line for line in code.splitlines() if line and line[0] != "$"]
            code = "\n".join(line[2:] for line in code.splitlines() if line.startswith("$ "))
        program = {"python": ["python"], "sh": ["bash", "-e"], "console": ["bash", "-e"]}[language]
        ran = execute(folder, *program, "-c", code)
        assert ran.returncode == 0, f"{code}\n{ran.stdout[-4000:]}"
        check_transcript(transcript, ran.stdout)
        count += 1
    return count


@pytest.mark.matrix
@pytest.mark.timeout(2400)
def test_tutorial_runs(tmp_path):
    assert run_examples(blocks(TUTORIAL), tmp_path) == 4


def test_recipes_run_and_run_again(tmp_path):
    assert run_examples(blocks(RECIPES) * 2, tmp_path) == 8


def test_readme_runs_and_its_loop_refuses_another_model(tmp_path):
    own = [block for block in blocks(README) if block not in blocks(TUTORIAL)]
    assert run_examples(own, tmp_path) == 2
    loop = next(code for _, code in own if "stepkeep.Run(" in code)
    other = execute(tmp_path, "python", "-c", loop.replace("manual_seed(0)", "manual_seed(1)"))
    assert "stepkeep.Mismatch" in other.stdout


def test_transcript_that_is_out_of_date_fails(tmp_path):
    assert run_examples([("console", "$ echo 7 of 9 steps\n12 of ... steps\n")], tmp_path) == 1
    with pytest.raises(AssertionError, match="the page has '7 of 9 layers'"):
        run_examples([("console", "$ echo 7 of 9 steps\n7 of 9 layers\n")], tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(PROJECT)))
def test_links_lead_somewhere_and_code_parses(page):
    broken = [
        f"{target.name}#{anchor}"
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []
    for language, code in blocks(page):
        if language == "python":
            ast.parse(code)


def test_readme_lists_every_page():
    assert {*MANUAL} <= {target for target, _ in links(README)}


def test_pages_that_the_code_names_exist():
    folders = "src", "python", "examples", "benches", "scripts"
    files = (f for folder in folders for f in (PROJECT / folder).rglob("*") if f.is_file())
    texts = (file.read_text() for file in files if file.suffix in (".rs", ".py", ".sbatch"))
    named = {PROJECT / page for text in texts for page in re.findall(r"docs/[\w/-]+\.md", text)}
    assert RECIPES in named and named <= {*MANUAL}


def test_references_follow_the_code():
    for path, text in references.pages().items():
        assert path.read_text() == text, "run scripts/references.py"


@pytest.mark.parametrize("plugin", ["llmcompressor", "autoround", "gptqmodel"])
def test_extra_installs_the_version_that_is_tested(plugin):
    project = tomllib.loads((PROJECT / "pyproject.toml").read_text())
    extra = project["project"]["optional-dependencies"][plugin]
    host = import_module(f"{stepkeep.__name__}.{plugin}._seams").HOST
    assert f"{host.distribution}=={host.works}" in extra
    assert [r for r in map(Requirement, extra) if version(r.name) not in r.specifier] == []
    stability = (PROJECT / "docs/reference/stability.md").read_text()
    assert f"{host.distribution} {host.works}" in stability
