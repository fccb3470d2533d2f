"""The mirror, against a real S3 server."""

import json
import logging
import os
import random
import re
import shutil
import socket
import subprocess
from pathlib import Path
from urllib.parse import quote

import pytest
import stepkeep
from mirror_jobs import (
    MIB,
    STEPS,
    AnyPlace,
    assert_straight,
    attempt,
    digests,
    layer,
    stopped,
    until,
)

pytestmark = pytest.mark.s3


def keys(server, url):
    bucket, prefix = url.removeprefix("s3://").split("/", 1)
    query = f"list-type=2&prefix={quote(prefix + '/', safe='')}"
    _, listing = server.request("GET", bucket, query=query)
    return [f"{bucket}/{key}" for key in re.findall("<Key>(.*?)</Key>", listing.decode())]


def objects(root):
    return sorted(path.name for path in (root / "objects").iterdir())


class TestSeaweedFS(AnyPlace):
    @pytest.fixture
    def stored(self, server, url):
        return lambda: digests(keys(server, url))


def test_status_names_the_mirror_which_has_no_key_beyond_its_format(root, url, server, command):
    stopped(root, url, 3)
    assert command("status", root)["mirror"] == {"url": url, "cursor": 3}
    assert command("status", root)["state"] == "stopped"
    found = keys(server, url)
    assert len(found) == len([*digests(found), "HEAD", "stepkeep-probe"])


def test_kill_during_an_upload_leaves_a_whole_mirror(root, url, server, start):
    job = """
        import random
        with stepkeep.Run(sys.argv[1], 12, mirror=sys.argv[2]) as run:
            for step in run:
                run.artifacts[step.name] = random.Random(step.index).randbytes(30 << 20)
                print(step.index, run.mirrored)
                while run.mirrored < run.cursor:
                    time.sleep(0.001)
    """
    cursor = cut = 0
    for _ in range(4):
        process = start(job, root, url)
        assert int(process.stdout.readline().split()[0]) == cursor
        process.stdout.readline()
        reported = int(process.stdout.readline().split()[1])
        before = set(keys(server, url))
        until(lambda before=before: set(keys(server, url)) - before)
        process.kill()
        process.wait()
        committed = stepkeep.load(root).cursor
        shutil.rmtree(root)
        with pytest.warns(stepkeep.RunWarning), stepkeep.Run(root, 12, mirror=url) as run:
            cursor = run.cursor
        assert reported <= cursor <= committed
        cut += cursor < committed
        for index, stored in enumerate(stepkeep.load(root).artifacts.values()):
            assert stored.read() == random.Random(index).randbytes(30 << 20)
        shutil.rmtree(root)
        if cursor > 8:
            break
    assert cut > 0


def test_run_goes_on_while_the_server_is_down_and_the_mirror_catches_up(
    root, url, server, command, caplog
):
    def after(run):
        if run.cursor == 1:
            until(lambda: run.mirrored == 1)
            server.kill()
        if run.cursor == 4:
            try:
                until(lambda: "the run goes on" in caplog.text)
                run.flush()
                status = command("status", root)
                assert (status["cursor"], status["mirror"]["cursor"]) == (4, 1)
                assert status["last_error"] is None
            finally:
                server.start()

    attempt(root, url, after=after)
    assert "is behind" not in caplog.text
    shutil.rmtree(root)
    assert attempt(root, url) == STEPS
    assert_straight(root)


def test_of_writers_that_start_together_only_one_goes_on(tmp_path, url, start):
    job = """
        with stepkeep.Run(sys.argv[1], 2, mirror=sys.argv[2]) as run:
            print("claimed")
            input()
            for step in run:
                run.state["writer"] = sys.argv[1]
    """
    writers = {name: start(job, name, url) for name in "abc"}
    assert [writer.stdout.readline() for writer in writers.values()] == ["claimed\n"] * 3
    errors = {name: writer.communicate("\n")[1] for name, writer in writers.items()}
    winners = [name for name, error in errors.items() if "stepkeep.Fenced" not in error]
    with stepkeep.Run(tmp_path / "reader", 2, mirror=url) as run:
        assert [run.state["writer"]] == winners


def test_damaged_objects_are_healed_and_a_damaged_mirror_is_not_believed(root, url, server, caplog):
    stopped(root, url, 3)
    digest = stepkeep.load(root).artifacts["2"].digest
    path = root / "objects" / digest

    def damage():
        path.unlink()
        path.write_bytes(layer(2)[:-1] + b"?")

    damage()
    with pytest.warns(stepkeep.RunWarning), stepkeep.Run(root, STEPS, mirror=url) as run:
        assert run.cursor == 3
    assert path.read_bytes() == layer(2)
    assert "in place of damaged" in caplog.text

    damage()
    (key,) = (key for key in keys(server, url) if key.endswith(digest))
    assert server.request("PUT", key, b"cut short")[0] == 200
    assert attempt(root, url) == 2
    shutil.rmtree(root)
    assert attempt(root, url) == STEPS
    assert_straight(root)


def test_another_job_is_refused_and_the_mirror_stays_as_it_is(tmp_path, root, url, server):
    stopped(root, url, 1)
    head = url.removeprefix("s3://") + "/HEAD"
    before = keys(server, url), server.request("GET", head)
    with pytest.raises(stepkeep.Mismatch, match="bits"):
        attempt(tmp_path / "other", url, identity={"bits": 8})
    assert (keys(server, url), server.request("GET", head)) == before


def test_push_and_pull_carry_a_root_and_its_rewind(tmp_path, root, url, command):
    stopped(root, None, 3)
    assert command("push", root, url)["bytes"] > 18 * MIB
    assert command("push", root, url) == {"cursor": 3, "bytes": 0, "ranks": []}
    assert command("status", root)["state"] == "stopped"
    command("pull", "copy", url)
    assert objects(tmp_path / "copy") == objects(root)

    command("rewind", root, "--to", 2, "--yes")
    assert "pass --yes" in command("push", root, url, code=2)
    command("push", root, url, "--yes")
    assert "pull it" in command("push", "copy", url, code=1)
    assert "pass --yes" in command("pull", "copy", url, code=2)
    command("pull", "copy", url, "--yes")
    assert_straight(tmp_path / "copy", 2)
    assert "no checkpoint" in command("pull", "new", url + "/typo", code=1)


@pytest.mark.parametrize("name", ["AWS_SECRET_ACCESS_KEY", "AWS_ACCESS_KEY_ID"])
def test_bad_credentials_fail_at_once_and_are_never_shown(root, url, monkeypatch, caplog, name):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv(name, "hunter2hunter2")
    with pytest.raises(stepkeep.StorageError, match="refuses these credentials") as refusal:
        attempt(root, url)
    assert "hunter2" not in str(refusal.value) + caplog.text
    assert not root.exists()


def test_missing_bucket_fails_at_once_and_is_not_created(root, url, server):
    with pytest.raises(stepkeep.StorageError, match="no such bucket"):
        attempt(root, "s3://absent/run")
    assert server.request("HEAD", "absent")[0] == 404
    assert not root.exists()


def test_no_credentials_is_an_error_and_no_call_for_the_machines_own(root, url, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as stand_in:
        monkeypatch.setenv("AWS_METADATA_ENDPOINT", f"http://127.0.0.1:{stand_in.getsockname()[1]}")
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
        with pytest.raises(stepkeep.Invalid, match="no credentials"):
            attempt(root, url)
        stand_in.setblocking(False)
        with pytest.raises(BlockingIOError):
            stand_in.accept()


def test_credentials_reach_no_file_of_the_root(root, url):
    stopped(root, url, 2)
    stored = b"".join(path.read_bytes() for path in root.rglob("*") if path.is_file())
    assert url.encode() in stored
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        assert os.environ[name].encode() not in stored


def test_quantizer_whose_root_is_deleted_after_a_kill_ends_with_the_same_bytes(tmp_path, url):
    # The same packages as in scripts/test, so that nothing is compiled again.
    build = "cargo test --locked -p stepkeep -p quantize --no-run --message-format=json"
    built = subprocess.check_output(build.split(), cwd=Path(__file__).parents[2], text=True)
    programs = (json.loads(line).get("executable") or "" for line in built.splitlines())
    (program,) = (program for program in programs if Path(program).name == "quantize")
    job = [program, "--samples=3", "--seq-len=96"]
    subprocess.run([*job, "--root=straight", "--out=expected"], cwd=tmp_path, check=True)

    job += ["--root=ckpt", "--out=out", f"--mirror={url}"]
    journal = tmp_path / "ckpt" / "journal.jsonl"
    with subprocess.Popen(job, cwd=tmp_path) as process:
        until(lambda: journal.exists() and journal.read_text().count("checkpoint_mirrored") > 2)
        process.kill()
    assert not (tmp_path / "out" / "model.safetensors").exists()
    shutil.rmtree(tmp_path / "ckpt")
    assert "resuming after layer" in subprocess.check_output(job, cwd=tmp_path, text=True)
    assert stepkeep.fingerprint(tmp_path / "out") == stepkeep.fingerprint(tmp_path / "expected")
