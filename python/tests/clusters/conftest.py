"""Real cluster software on one machine. `scripts/test clusters` runs these tests."""

import os
import socket
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import pytest


@pytest.fixture(scope="session", autouse=True)
def isolated():
    """The servers below are never stopped: they end with the namespaces."""
    assert os.environ.get("STEPKEEP_TEST_ISOLATED"), "run these under scripts/isolated"


@dataclass
class Gluster:
    """One volume as two hosts see it. Each mount has a client process and caches of its own."""

    a: Path
    b: Path

    def client(self, mount):
        """The pid of a mount's client. Stopping it freezes that host, with its locks held."""
        return int(mount.with_suffix(".pid").read_text())


@pytest.fixture(scope="session")
def gluster(isolated, tmp_path_factory):
    home = tmp_path_factory.mktemp("gluster")
    settings = {
        "working-directory": home / "state",
        "glusterd-sockfile": home / "socket",
        "transport-type": "socket",
        "transport.address-family": "inet",
        "transport.socket.bind-address": "127.0.0.1",
    }
    options = "".join(f"option {name} {value}\n" for name, value in settings.items())
    (home / "volfile").write_text(f"volume management\ntype mgmt/glusterd\n{options}end-volume\n")

    def files(name):
        return ["-p", home / f"{name}.pid", "-l", home / f"{name}.log"]

    subprocess.run(["glusterd", "-f", home / "volfile", *files("glusterd")], check=True)

    control = ["gluster", "--mode=script", f"--glusterd-sock={home}/socket", "volume"]
    for words in [("create", f"{socket.gethostname()}:{home}/brick", "force"), ("start",)]:
        subprocess.run([*control, words[0], "test", *words[1:]], check=True)
    for name in "ab":
        (home / name).mkdir()
        mount = ["glusterfs", "-s", "127.0.0.1", "--volfile-id=test", *files(name), home / name]
        # The brick needs a moment to listen.
        for _ in range(20):
            if subprocess.run(mount).returncode == 0 and os.path.ismount(home / name):
                break
            time.sleep(0.5)
        assert os.path.ismount(home / name), (home / f"{name}.log").read_text()
    return Gluster(home / "a", home / "b")
