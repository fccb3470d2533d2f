"""A path means what the user meant when they gave it."""

import os
from pathlib import Path

import pytest
import stepkeep


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    """An empty current folder, beside the home folder."""
    for name in ("here", "home"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    return tmp_path / "here"


def steps_run(root):
    with stepkeep.Run(root, 2) as run:
        return [run.artifacts.update({step.name: b"x"}) or step.index for step in run]


@pytest.mark.parametrize("url", ["s3://b/j", Path("s3://b/j"), b"gs://b/j"])
def test_url_is_refused_as_a_root(url, here):
    for use in (steps_run, stepkeep.load):
        with pytest.raises(stepkeep.Invalid, match=r"is a URL.*mirror="):
            use(url)
    assert not any(here.iterdir())


@pytest.mark.parametrize("path", ["~/job", Path("~/job"), b"~/job"])
def test_tilde_is_the_home_folder(path, here, tmp_path):
    steps_run(path)
    assert stepkeep.load(tmp_path / "home/job").finished and stepkeep.load(path).finished
    assert stepkeep.fingerprint(path) == stepkeep.fingerprint(tmp_path / "home/job")
    assert not any(here.iterdir())


def test_command_reads_paths_in_the_same_way(command, tmp_path):
    steps_run("~/job")
    command("export", "~/job", "--out=~/out")
    assert sorted(os.listdir(tmp_path / "home/out")) == ["0", "1"]
    assert "is a URL" in command("export", "~/job", "--out=s3://b/j", code=1)
    assert "is a URL" in command("status", "s3://b/j", code=1)


@pytest.mark.parametrize("path", ["s3://bucket/job", "~/job"])
def test_root_under_the_literal_name_still_resumes_with_a_warning(path, here, caplog):
    assert steps_run(f"./{path}") == [0, 1] and not caplog.records
    assert steps_run(path) == [] and stepkeep.load(path).finished
    assert [str(here / path) in record.message for record in caplog.records] == [True, True]


def test_relative_paths_are_fixed_when_they_are_given(here, tmp_path):
    (here / "file").write_bytes(b"meant")
    (tmp_path / "file").write_bytes(b"another")
    run = stepkeep.Run("job", 1)
    os.chdir(tmp_path / "home")
    with run:
        for _ in run:
            os.chdir(here)
            run.artifacts["file"] = Path("file")
            os.chdir(tmp_path)
    assert stepkeep.load(here / "job").artifacts["file"].read() == b"meant"
