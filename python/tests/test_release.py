"""The two promises, against what `scripts/record_release.py` recorded of the release."""

import builtins
import importlib
import shutil
from pathlib import Path

import command_facts
import griffe
import mock_store
import pytest
import release_jobs
import stepkeep
from release_jobs import STOP_AT, in_ranks, tracked, values

FIXTURES = Path(__file__).parents[2] / "fixtures"
RELEASES = sorted(FIXTURES.glob("release-*"))
assert RELEASES


@pytest.fixture
def s3(cloud):
    with mock_store.S3() as server:
        cloud(**release_jobs.variables(server))
        yield server


@pytest.fixture(scope="module")
def released():
    return griffe.load("stepkeep", search_paths=[FIXTURES / "api"], try_relative_path=False)


def test_python_api_of_the_release_still_works(released):
    today = griffe.load("stepkeep", search_paths=[Path(stepkeep.__file__).parents[1]])
    assert released["Run"].parameters["root"].required
    broken = [
        f"{breakage.obj.path}: {breakage.kind.value}: {breakage.old_value}"
        for breakage in griffe.find_breaking_changes(released, today)
        # griffe compares where the bases are defined, which is private. The next test has them.
        if breakage.kind is not griffe.BreakageKind.CLASS_REMOVED_BASE
    ]
    assert not broken, "\n".join(broken)


def test_released_names_import_and_errors_keep_their_bases(released):
    for stub in [released, *released.modules.values()]:
        module = importlib.import_module(stub.path)
        assert [name for name in stub.exports if not hasattr(module, name)] == []
        for name, cls in stub.classes.items():
            for base in {str(base) for base in cls.bases} - {"Protocol"}:
                assert issubclass(getattr(module, name), (vars(builtins) | vars(module))[base])


def test_command_keeps_its_flags_exit_codes_and_json_fields(tmp_path_factory, s3):
    missing = set((FIXTURES / "api" / "command.txt").read_text().splitlines())
    assert missing
    # What a live run reports comes from other threads, so one look may be too early.
    for _ in range(3):
        s3.objects.clear()
        missing -= command_facts.observe(tmp_path_factory.mktemp("roots"), RELEASES[-1] / "ranks")
        if not missing:
            break
    assert not missing, "\n".join(sorted(missing))


@pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
class TestRootsThatAReleaseWrote:
    @pytest.fixture(autouse=True)
    def copy(self, release, tmp_path, monkeypatch, s3):
        """The test runs in a copy of the release's folder, and the server holds its mirrors."""
        monkeypatch.chdir(shutil.copytree(release, tmp_path, dirs_exist_ok=True))
        for path in Path("bucket").rglob("*"):
            if path.is_file():
                s3.put(str(path.relative_to("bucket")), path.read_bytes())

    @pytest.mark.parametrize("name", ["values", "tracked", "ranks"])
    def test_every_generation_is_whole(self, command, name):
        assert command("verify", name)["resume_at"] == STOP_AT

    def test_values_and_generators_resume(self):
        assert values("values") == (STOP_AT, values("straight")[1])

    def test_tracked_model_resumes(self):
        assert tracked("tracked") == (STOP_AT, tracked("straight")[1])

    def test_mirror_resumes_without_its_root_and_takes_more(self):
        _, straight = values("straight")
        assert values("new", mirror="s3://bucket/values") == (STOP_AT, straight)
        assert values("newer", mirror="s3://bucket/values") == (4, straight)

    def test_ranks_resume_from_their_roots_and_from_their_mirror(self):
        straight, from_roots, from_mirror = in_ranks(
            {"root": "straight"}, {"root": "ranks"}, {"root": "new", "mirror": "s3://bucket/ranks"}
        )
        assert straight[0] != straight[1]
        assert from_roots == from_mirror == tuple([STOP_AT, ended] for _, ended in straight)
