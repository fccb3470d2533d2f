"""A root on real shared file systems, as two hosts use it, and on real full disks."""

import contextlib
import errno
import json
import os
import signal
import subprocess
import sys
import textwrap
import time
import uuid

import pytest
import stepkeep

pytestmark = pytest.mark.cluster


def on_host(name, *command):
    """A command under another host name, so that stepkeep cannot tell whether it lives."""
    named = ["unshare", "--uts", "sh", "-c", 'hostname "$0" && exec "$@"', name]
    return [*named, sys.executable, "-u", "-Wignore:the run was left", *map(str, command)]


@pytest.fixture
def host():
    processes = []

    def start(name, code, *arguments):
        code = "import os, sys, time, stepkeep\n" + textwrap.dedent(code)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        processes.append(subprocess.Popen(on_host(name, "-c", code, *arguments), **pipes))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()


def ask(process, request=""):
    print(request, file=process.stdin)
    return process.stdout.readline().strip()


def report(*words):
    ran = subprocess.run(on_host("login", "-m", "stepkeep", "--json", *words), capture_output=True)
    assert ran.returncode == 0, (ran.stdout + ran.stderr).decode()
    return json.loads(ran.stdout)


@pytest.fixture
def on_gluster(gluster):
    name = uuid.uuid4().hex
    return gluster.a / name, gluster.b / name


@pytest.fixture
def on_sshfs(tmp_path):
    """Two mounts with default options. Their SFTP servers run on pipes, with no network."""
    server = tmp_path / "sftp"
    server.write_text("#!/bin/sh\nexec /usr/lib/openssh/sftp-server\n")
    server.chmod(0o755)
    for name in ["served", "a", "b"]:
        (tmp_path / name).mkdir()
    for name in "ab":
        mount = ["sshfs", "-o", f"ssh_command={server}", f"host:{tmp_path}/served", tmp_path / name]
        subprocess.run(mount, check=True)
    return tmp_path / "a/ckpt", tmp_path / "b/ckpt"


# Does one step at each request, and says when it is durable. Between them it obeys `look`, which
# fills its host's cache as a waiting standby would, and `close`.
HOLDER = """
    run = None
    for request in map(str.strip, sys.stdin):
        if request == "look":
            os.listdir(sys.argv[1])
            print(len(open(sys.argv[1] + "/CURRENT").read()))
        elif request == "close":
            run.__exit__(None, None, None)
            run = print("closed")
        else:
            try:
                if run is None:
                    run = stepkeep.Run(sys.argv[1], 1000, background=False).__enter__()
                    steps = iter(run)
                    step = next(steps)
                run.state["last"] = step.index
                run.artifacts[step.name] = str(step.index).encode()
                step = next(steps)
                print(run.durable)
            except stepkeep.Error as error:
                run = print(type(error).__name__)
"""


@pytest.mark.parametrize("shared", ["on_gluster", "on_sshfs"])
def test_200_quick_handovers_lose_nothing(shared, request, host):
    roots = request.getfixturevalue(shared)
    holder, standby = host("alpha", HOLDER, roots[0]), host("beta", HOLDER, roots[1])
    for durable in range(1, 403, 2):
        assert ask(holder) == str(durable)
        assert int(ask(standby, "look")) > 0
        assert ask(holder) == str(durable + 1)
        ask(holder, "close")
        holder, standby = standby, holder
    assert report("verify", roots[0])["resume_at"] == 402


def test_killed_host_is_replaced_where_it_was(on_gluster, host):
    holder, standby = host("alpha", HOLDER, on_gluster[0]), host("beta", HOLDER, on_gluster[1])
    assert (ask(holder), ask(standby), ask(holder)) == ("1", "Busy", "2")
    holder.kill()
    assert ask(standby) == "3"


def test_frozen_host_is_replaced_and_then_fenced(gluster, on_gluster, host):
    holder, standby = host("alpha", HOLDER, on_gluster[0]), host("beta", HOLDER, on_gluster[1])
    assert ask(holder) == "1"
    frozen = [holder.pid, gluster.client(gluster.a)]
    try:
        for pid in frozen:
            os.kill(pid, signal.SIGSTOP)
        assert subprocess.run(["flock", "-n", on_gluster[1] / "LOCK", "true"]).returncode == 1
        assert (ask(standby), ask(standby, "close"), ask(standby)) == ("2", "closed", "3")
    finally:
        for pid in frozen:
            os.kill(pid, signal.SIGCONT)
    assert (ask(holder), ask(standby)) == ("Fenced", "4")
    assert report("verify", on_gluster[0])["whole"] == [4, 3]


# Every commit replaces objects, and the same few contents come back.
BUSY_WRITER = """
    with stepkeep.Run(sys.argv[1], 100_000) as run:
        for step in run:
            run.state["last"] = step.index
            run.artifacts["latest"] = bytes([step.index % 5]) * 300_000
            run.artifacts[f"small/{step.index % 7}"] = str(step.index).encode()
            if step.index == 3:
                print("running")
            time.sleep(0.03)
"""


@pytest.mark.parametrize("shared", ["on_gluster", "on_sshfs"])
def test_500_looks_from_another_host_find_a_live_and_whole_root(shared, request, host):
    own, other = request.getfixturevalue(shared)
    writer = host("alpha", BUSY_WRITER, own)
    assert writer.stdout.readline() == "running\n"
    cursors = []
    for look in range(500):
        verified = report("verify", other)
        assert verified["damage"] == [] and verified["whole"], verified
        cursors.append(verified["resume_at"])
        if look % 5 == 0:
            assert report("status", other)["state"] == "running"
            assert report("log", other)["events"]
            assert stepkeep.load(other).cursor >= cursors[-1]
    assert cursors == sorted(cursors) and len(set(cursors)) > 100
    assert writer.poll() is None


def test_gc_keeps_scratch_until_its_process_on_another_host_exits(on_gluster, host):
    exporter = """
        with stepkeep.Run(sys.argv[1], 1) as run:
            offload = run.scratch / "offload"
            offload.write_bytes(b"weights")
            for step in run:
                step.skip()
        print("exporting")
        input()
        print(offload.read_text())
    """
    own, other = on_gluster
    process = host("alpha", exporter, own)
    assert process.stdout.readline() == "exporting\n"
    assert [kept["host"] for kept in report("gc", other)["kept"]] == ["alpha"]
    with stepkeep.Run(other, 1) as again:
        assert list(again) == []
    time.sleep(2)
    assert ask(process) == "weights" and process.wait() == 0
    time.sleep(2)
    assert report("gc", other)["scratch"] == {"files": 1, "bytes": 7}


def fill(folder):
    """Uses up the room for data, and then for folders."""
    with open(folder / "filler", "wb", buffering=0) as file:
        for size in [1 << 20, 4096]:
            with contextlib.suppress(OSError):
                while True:
                    file.write(b"x" * size)
                    os.fsync(file.fileno())
    with pytest.raises(OSError) as full:
        for number in range(1_000_000):
            (folder / str(number)).mkdir()
            (folder / str(number) / "file").write_bytes(b"x" * 1000)
    assert full.value.errno == errno.ENOSPC


@pytest.mark.parametrize(
    "mkfs", [["mkfs.ext4", "-m0", "-N9000"], ["mkfs.xfs"], ["mkfs.btrfs"]], ids=lambda m: m[0]
)
def test_gc_frees_a_full_disk(mkfs, tmp_path, host):
    image, disk = tmp_path / "image", tmp_path / "disk"
    with open(image, "wb") as file:
        file.truncate(300 << 20)
    disk.mkdir()
    subprocess.run([*mkfs, "-q", image], check=True)
    subprocess.run(["mount", "-o", "loop", image, disk], check=True)
    holder = host("alpha", HOLDER, disk / "ckpt")
    assert (ask(holder), ask(holder, "close")) == ("1", "closed")
    (disk / "ckpt/objects" / ("0" * 64)).write_bytes(os.urandom(20 << 20))
    fill(disk)
    assert ask(holder) == "StorageError"

    assert report("gc", disk / "ckpt")["objects"] == {"files": 1, "bytes": 20 << 20}
    # XFS and btrfs give the room back a moment later.
    subprocess.run(["sync", "--file-system", disk], check=True)
    assert ask(holder) == "2"
