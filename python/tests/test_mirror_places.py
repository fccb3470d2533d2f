"""The mirror in a folder, and on mocks of Google Cloud Storage and of S3's servers."""

import itertools
import json
import os
import shutil
import signal
import sys
import threading
from datetime import UTC, datetime, timedelta
from pathlib import Path

import mock_store
import pytest
import stepkeep
from mirror_jobs import (
    STEPS,
    AnyPlace,
    AnyServer,
    assert_straight,
    attempt,
    digests,
    stopped,
    until,
)
from mock_store import error

URL = "s3://bucket/run"


def use(cloud, server):
    cloud(AWS_ENDPOINT_URL=server.endpoint, AWS_ACCESS_KEY_ID="someone", AWS_SECRET_ACCESS_KEY="x")


@pytest.fixture
def s3(cloud):
    with mock_store.S3() as server:
        use(cloud, server)
        yield server


def count(root, url, steps=2, **keywords):
    """A job with next to no data. Returns the cursor that it resumed from."""
    with stepkeep.Run(root, steps, mirror=url, rng=False, **keywords) as run:
        resumed = run.cursor
        for step in run:
            run.state["done"] = step.index + 1
    return resumed


def assert_carries_a_job(tmp_path, url):
    assert [count(tmp_path / name, url) for name in ("first", "second")] == [0, 2]


class TestFolder(AnyPlace):
    @pytest.fixture
    def url(self, tmp_path):
        return f"file://{tmp_path}/shared/run"

    @pytest.fixture
    def stored(self, tmp_path):
        return lambda: digests((tmp_path / "shared").rglob("*"))

    def test_spellings_of_a_folder_are_one_mirror(self, tmp_path, url, monkeypatch):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("HOME", str(tmp_path))
        count("root", Path("shared/run"))
        for index, mirror in enumerate(
            [url, "shared/run/", "~/shared/run", tmp_path / "shared/run"]
        ):
            assert count(f"root-{index}", mirror) == 2

    def test_place_that_would_be_no_safe_copy_is_refused(self, tmp_path, root, monkeypatch):
        monkeypatch.chdir(tmp_path)
        count("other", None)
        for mirror, reason in [
            ("bucket/run", "write s3://bucket/prefix"),
            (Path(URL), "is not like s3://"),
            (root / "copy", "lies in the root"),
            (root, "lies in the root"),
            ("other", "holds a root"),
        ]:
            with pytest.raises(stepkeep.Invalid, match=reason):
                count(root, mirror)
        assert os.listdir(tmp_path) == ["other"]

    def test_stored_layout_resumes_and_is_not_taken_for_a_root(self, tmp_path, root):
        fixture = Path(__file__).parents[2] / "fixtures" / "v1-mirror"
        pinned = "d799f7c005f67bc3952f554d269688446d92a769ef053bc54bac43cf40df2d26"
        assert stepkeep.fingerprint(fixture) == pinned, "never regenerate a fixture"
        mirror = shutil.copytree(fixture, tmp_path / "mirror")
        with pytest.raises(stepkeep.Invalid, match="is a mirror, not a root"):
            count(mirror, None)
        assert stepkeep.fingerprint(mirror) == pinned
        assert count(root, mirror, steps=3) == 3
        assert [a.read() for a in stepkeep.load(root).artifacts.values()] == [b"x"] * 3

    def test_cut_object_is_not_believed_and_leftovers_go(self, tmp_path, root, url):
        stopped(root, url, 3)
        (path,) = (tmp_path / "shared").rglob(stepkeep.load(root).artifacts["2"].digest)
        os.truncate(path, 1000)
        leftover = path.with_name("0" * 64 + ".unfinished-1")
        leftover.write_bytes(b"of a put that was killed")
        shutil.rmtree(root)
        assert attempt(root, url) == 2
        shutil.rmtree(root)
        assert attempt(root, url) == STEPS
        assert_straight(root)
        assert not leftover.exists()

    def test_damage_that_the_uploader_finds_ends_the_run(self, root, url):
        def damage(event):
            # After the commit, and before its upload.
            if event.name == "checkpoint_committed" and event.cursor == 1:
                path = max((root / "objects").iterdir(), key=lambda path: path.stat().st_size)
                size = path.stat().st_size
                path.unlink()
                path.write_bytes(bytes(size))

        with pytest.raises(stepkeep.Corrupt, match="does not match its digest"):
            attempt(root, url, on_event=damage)

    def test_job_that_is_refused_after_its_start_fences_nobody(self, tmp_path, root, url):
        def intrude(run):
            if run.cursor == 2:
                until(lambda: run.mirrored == 2)
                second = stepkeep.Run(tmp_path / "second", STEPS, mirror=url)
                with pytest.raises(ValueError, match="another model"), second:
                    for _ in second:
                        raise ValueError("another model")

        attempt(root, url, after=intrude)
        assert attempt(tmp_path / "third", url) == STEPS


class TestGoogle(AnyServer):
    @pytest.fixture
    def server(self, cloud):
        with mock_store.Google() as server:
            cloud(GOOGLE_BASE_URL=server.endpoint, GOOGLE_BEARER_TOKEN="someone")
            yield server

    @pytest.fixture
    def url(self, server):
        return "gs://bucket/run"

    @pytest.fixture
    def stored(self, server):
        return lambda: digests(server.objects)

    @pytest.fixture
    def secret(self):
        return "GOOGLE_BEARER_TOKEN"

    def test_limit_on_writes_to_one_name_is_waited_out(self, tmp_path, url, server):
        server.seconds_between_writes = 0.1
        assert_carries_a_job(tmp_path, url)


def test_server_that_takes_an_etag_only_without_quotes_works(tmp_path, cloud):
    with mock_store.Ceph() as server:
        use(cloud, server)
        assert_carries_a_job(tmp_path, URL)


def test_server_without_conditional_puts_is_refused_for_that_reason(root, s3):
    s3.fault = lambda r: error(501, "NotImplemented") if r.headers["If-None-Match"] else None
    with pytest.raises(stepkeep.Invalid, match="does not implement the conditions of a put"):
        count(root, URL)


def test_connection_that_drops_at_a_conditional_put_is_no_failure(tmp_path, s3):
    turns = itertools.cycle([(0, {}, b""), None])
    s3.fault = lambda request: next(turns) if request.headers["If-Match"] else None
    assert_carries_a_job(tmp_path, URL)


def test_silent_server_is_asked_again(tmp_path, s3, cloud):
    cloud(AWS_TIMEOUT="300ms")
    calls, asked_again = itertools.count(), threading.Event()

    def keep_silent(request):
        if next(calls) > 0:
            return asked_again.set()
        waited.append(asked_again.wait(20))
        return 0, {}, b""

    s3.fault, waited = keep_silent, []
    assert_carries_a_job(tmp_path, URL)
    assert waited == [True]


def test_bucket_goes_before_the_endpoint_in_the_virtual_hosted_style(tmp_path, s3, cloud):
    cloud(AWS_ENDPOINT_URL="http://store.test", AWS_VIRTUAL_HOSTED_STYLE_REQUEST="true")
    cloud(HTTP_PROXY=s3.endpoint, http_proxy=s3.endpoint, no_proxy="127.0.0.1")
    assert_carries_a_job(tmp_path, URL)
    assert "run/HEAD" in s3.objects


def test_bare_404_is_not_taken_for_an_empty_mirror(root, s3):
    s3.fault = lambda request: (404, {}, b"no route to NoSuchKey") if request.key else None
    with pytest.raises(stepkeep.StorageError, match="404"):
        count(root, URL)


def test_run_push_and_pull_say_what_they_wait_for_and_go_on(tmp_path, root, s3, start):
    count(root, None)
    assert count(tmp_path / "first", URL) == 0
    s3.fault = lambda request: error(503, "SlowDown")
    command = "import runpy; runpy.run_module('stepkeep', run_name='__main__')"
    job = "with stepkeep.Run('resumed', 2, mirror=sys.argv[1], rng=False): pass"
    processes = [
        start(command, "push", root, URL + "-2"),
        start(command, "pull", "pulled", URL),
        start(job, URL),
    ]
    interrupted = start(job, URL)
    for process in [*processes, interrupted]:
        line = process.stderr.readline()
        assert all(part in line for part in (URL, s3.endpoint, "throttles", "up to 4m")), line
    interrupted.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in interrupted.communicate()[1]
    s3.fault = lambda request: None
    assert [process.wait() for process in processes] == [0, 0, 0]
    assert [stepkeep.load(tmp_path / name).cursor for name in ("pulled", "resumed")] == [2, 2]
    assert count(tmp_path / "last", URL + "-2") == 2


def test_patience_can_be_set(root, s3, start):
    s3.fault = lambda request: error(503, "ServiceUnavailable")
    command = "import runpy; runpy.run_module('stepkeep', run_name='__main__')"
    pull = start(command, "pull", "pulled", URL, "--max-wait", "1s")
    with pytest.raises(stepkeep.StorageError, match="gave up waiting"):
        count(root, URL, mirror_patience="1s")
    assert "gave up waiting" in pull.communicate()[1]


def test_profile_names_the_server_and_its_credentials_are_renewed(
    tmp_path, root, s3, cloud, monkeypatch
):
    for name in ("AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    (tmp_path / "aws-config").write_text(f"[profile work]\nendpoint_url = {s3.endpoint}\n")
    cloud(AWS_PROFILE="work", PATH=tmp_path)
    with pytest.raises(stepkeep.StorageError, match="needs the AWS CLI"):
        count(root, URL)

    (tmp_path / "aws").write_text(
        f"#!{sys.executable} -S\nimport os\n"
        "assert os.environ['AWS_EC2_METADATA_DISABLED'] == 'true'\n"
        f"print(open('{tmp_path}/exported').read())"
    )
    (tmp_path / "aws").chmod(0o755)

    def issue(key, lifetime):
        end = (datetime.now(UTC) + lifetime).isoformat()
        exported = {"AccessKeyId": key, "SecretAccessKey": "x", "Expiration": end}
        (tmp_path / "issued").write_text(json.dumps(exported))
        (tmp_path / "issued").replace(tmp_path / "exported")
        s3.is_known = lambda request: f"Credential={key}/" in request.headers["Authorization"]

    issue("first", timedelta(seconds=1))
    with stepkeep.Run(root, 2, mirror=URL) as run:
        issue("second", timedelta(hours=1))
        for step in run:
            step.skip()
    assert run.mirrored == 2
