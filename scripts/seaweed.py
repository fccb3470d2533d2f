"""A SeaweedFS server on 127.0.0.1, for the mirror's tests and its benchmark.

As a program, it installs SeaweedFS if it can, and fails if there is none to be had.
"""

import hashlib
import hmac
import http.client
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Self

_HOME = Path(__file__).resolve().parents[1] / "target" / "seaweedfs"
_SERVICES = ("master", "volume", "filer", "s3")
BUCKET = "checkpoints"


def find() -> str | None:
    """The `weed` on the path, or else one that micromamba installs from conda-forge."""
    path = os.pathsep.join([os.environ.get("PATH", ""), str(_HOME / "bin")])
    if shutil.which("weed", path=path) is None and shutil.which("micromamba"):
        create = ["micromamba", "create", "--quiet", "--yes", "--prefix", str(_HOME)]
        subprocess.run([*create, "--channel", "conda-forge", "seaweedfs=4.18"], check=True)
    return shutil.which("weed", path=path)


class Server:
    """It keeps its data in `folder`, and has the one bucket `BUCKET`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._key, self._secret = secrets.token_hex(8), secrets.token_hex(16)
        names = [f"{service}.port{kind}" for service in _SERVICES for kind in ("", ".grpc")]
        self._ports = dict(zip(names, _free_ports(len(names)), strict=True))
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def variables(self) -> dict[str, str]:
        return {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._ports['s3.port']}",
            "AWS_ACCESS_KEY_ID": self._key,
            "AWS_SECRET_ACCESS_KEY": self._secret,
            "NO_PROXY": "127.0.0.1",
        }

    def __enter__(self) -> Self:
        keys = [{"accessKey": self._key, "secretKey": self._secret}]
        user = {"name": "tests", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
        (self.folder / "keys.json").write_text(json.dumps({"identities": [user]}))
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def start(self) -> None:
        """Returns once a put has succeeded."""
        if (weed := find()) is None:
            raise RuntimeError("neither weed nor micromamba is on the path")
        flags = (
            "server -dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.peers=none "
            "-master.telemetry=false -master.volumeSizeLimitMB=256 -volume.max=64 -s3 "
            "-s3.config=keys.json -s3.port.iceberg=0 "
            "-filer.localSocket=filer.sock -s3.localSocket=s3.sock"
        )
        ports = [f"-{name}={port}" for name, port in self._ports.items()]
        with (self.folder / "log").open("ab") as log:
            self._process = subprocess.Popen(
                [weed, *flags.split(), *ports],
                cwd=self.folder,
                env=without_clouds(),
                stdout=log,
                stderr=log,
            )
        began = time.monotonic()
        while not self._accepts_a_put():
            if self._process.poll() is not None or time.monotonic() - began > 120:
                self.kill()
                raise RuntimeError((self.folder / "log").read_text(errors="replace")[-3000:])
            time.sleep(0.2)

    def kill(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.wait()

    def _accepts_a_put(self) -> bool:
        try:
            self.request("PUT", BUCKET)
            # Twice: the second put to a new server waits over 10 s for its volumes.
            return all(self.request("PUT", f"{BUCKET}/ready", b"yes")[0] == 200 for _ in range(2))
        except (OSError, http.client.HTTPException):
            return False

    def request(
        self, method: str, path: str, body: bytes = b"", query: str = ""
    ) -> tuple[int, bytes]:
        """Signs with AWS Signature Version 4. `query` must be sorted and escaped."""
        host, now = f"127.0.0.1:{self._ports['s3.port']}", time.gmtime()
        moment, digest = time.strftime("%Y%m%dT%H%M%SZ", now), hashlib.sha256(body).hexdigest()
        headers = {"host": host, "x-amz-content-sha256": digest, "x-amz-date": moment}
        names, scope = ";".join(headers), f"{moment[:8]}/us-east-1/s3/aws4_request"
        lines = "".join(f"{name}:{value}\n" for name, value in headers.items())
        canonical = "\n".join([method, f"/{path}", query, lines, names, digest]).encode()
        text = f"AWS4-HMAC-SHA256\n{moment}\n{scope}\n{hashlib.sha256(canonical).hexdigest()}"
        signature = f"AWS4{self._secret}".encode()
        for part in (*scope.split("/"), text):
            signature = hmac.digest(signature, part.encode(), "sha256")
        headers["authorization"] = (
            f"AWS4-HMAC-SHA256 Credential={self._key}/{scope}, SignedHeaders={names}, "
            f"Signature={signature.hex()}"
        )
        connection = http.client.HTTPConnection(host, timeout=30)
        try:
            connection.request(method, f"/{path}?{query}".rstrip("?"), body, headers)
            answer = connection.getresponse()
            return answer.status, answer.read()
        finally:
            connection.close()


def without_clouds() -> dict[str, str]:
    """The environment, less all that could lead to a real account."""
    clouds = ("AWS_", "AZURE_", "GOOGLE_", "STEPKEEP_AWS_", "STEPKEEP_CLOUD_")
    return {k: v for k, v in os.environ.items() if not k.startswith(clouds)}


def _free_ports(count: int) -> list[int]:
    """Below those that the system hands to clients, so that they stay free over a restart."""
    ports: list[int] = []
    with ExitStack() as held:
        while len(ports) < count:
            port, probe = 20_000 + secrets.randbelow(10_000), held.enter_context(socket.socket())
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
            ports.append(port)
    return ports


if __name__ == "__main__":
    sys.exit(find() is None)
