"""A job with a mirror, and what every place for a mirror has to do."""

import logging
import random
import re
import shutil
import time

import pytest
import stepkeep

STEPS = 6
MIB = 1 << 20


def layer(index):
    """The even ones go up in parts."""
    return random.Random(index).randbytes(1000 if index % 2 else 9 * MIB + index)


def attempt(root, url, steps=STEPS, after=lambda run: None, identity=None, **keywords):
    """Returns the cursor that it resumed from."""
    with stepkeep.Run(root, steps, identity, mirror=url, **keywords) as run:
        resumed = run.cursor
        assert run.state.get("done", 0) == resumed
        for step in run:
            run.artifacts[step.name] = layer(step.index)
            run.state["done"] = step.index + 1
            after(run)
    return resumed


def stop_after(steps):
    return lambda run: run.cursor + 1 == steps and run.request_stop()


def stopped(root, url, cursor):
    def after(run):
        # Or a slow mirror would skip a generation.
        until(lambda: url is None or run.mirrored == run.cursor)
        stop_after(cursor)(run)

    with pytest.raises(stepkeep.Stopped):
        attempt(root, url, after=after)


def assert_straight(root, cursor=STEPS):
    snapshot = stepkeep.load(root)
    assert snapshot.cursor == cursor
    assert [a.read() for a in snapshot.artifacts.values()] == [layer(i) for i in range(cursor)]


def until(holds):
    began = time.monotonic()
    while not holds():
        assert time.monotonic() - began < 120, "it never happened"
        time.sleep(0.002)


def digests(keys):
    return [found[1] for key in keys if (found := re.search("/([0-9a-f]{64})$", str(key)))]


class AnyPlace:
    """Tests of the `url` fixture. The fixture `stored` lists the digests kept there."""

    def test_lost_root_resumes_and_only_what_is_retained_stays(self, root, url, stored, command):
        stopped(root, url + "/two words/ünï", 3)
        shutil.rmtree(root)
        assert attempt(root, url + "/two words/ünï") == 3
        assert_straight(root)
        assert command("pull", "copy", url + "/two words/ünï")["cursor"] == STEPS
        assert_straight(root.parent / "copy")
        needed = {path.name for path in (root.parent / "copy" / "objects").iterdir()}
        # And the table.
        assert needed < set(stored()) and len(stored()) == len(needed) + 1

    def test_pushed_root_resumes_elsewhere(self, tmp_path, root, url, command):
        stopped(root, None, 2)
        assert command("push", root, url)["bytes"] > 9 * MIB
        assert command("push", root, url)["bytes"] == 0
        assert attempt(tmp_path / "other", url) == 2
        assert_straight(tmp_path / "other")

    def test_second_writer_fences_the_first(self, tmp_path, url):
        def take_over(run):
            if run.cursor == 2:
                until(lambda: run.mirrored == 2)
                stopped(tmp_path / "second", url, 4)

        with pytest.raises(stepkeep.Fenced, match=str(url)):
            attempt(tmp_path / "first", url, after=take_over)
        assert attempt(tmp_path / "third", url) == 4
        assert_straight(tmp_path / "third")

    def test_job_that_is_refused_while_it_restores_fences_nobody(self, tmp_path, root, url):
        def intrude(run):
            if run.cursor == 2:
                until(lambda: run.mirrored == 2)
                with pytest.raises(stepkeep.Mismatch, match="rng"):
                    attempt(tmp_path / "second", url, rng=True)

        attempt(root, url, after=intrude, rng=False)
        assert attempt(tmp_path / "third", url, rng=False) == STEPS


class AnyServer(AnyPlace):
    """`secret` is a fixture with the name of the variable that holds one."""

    def test_bad_credentials_fail_at_once_and_are_never_shown(
        self, root, url, secret, monkeypatch, caplog
    ):
        caplog.set_level(logging.DEBUG)
        monkeypatch.setenv(secret, "hunter2hunter2hunter")
        with pytest.raises(stepkeep.StorageError, match="refuses these credentials") as refusal:
            attempt(root, url)
        assert "hunter2" not in str(refusal.value) + caplog.text
        assert "waiting" not in caplog.text and not root.exists()

    def test_missing_bucket_fails_at_once(self, root, url):
        with pytest.raises(stepkeep.StorageError, match="no such bucket"):
            attempt(root, url.partition(":")[0] + "://absent/run")
        assert not root.exists()
