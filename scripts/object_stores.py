"""MinIO, Azurite and the AWS CLI, for the tests in python/tests/clusters.

As a program, it installs them and SeaweedFS into target/. That needs micromamba and npm.
"""

import subprocess
import sys
from pathlib import Path

import seaweed

_HOME = Path(__file__).resolve().parents[1] / "target" / "object-stores"
MINIO = _HOME / "conda" / "bin" / "minio"
AWS = _HOME / "conda" / "bin" / "aws"
AZURITE = _HOME / "npm" / "node_modules" / ".bin" / "azurite-blob"


def install() -> None:
    if not (MINIO.exists() and AWS.exists()):
        create = ["micromamba", "create", "--quiet", "--yes", "--prefix", str(_HOME / "conda")]
        subprocess.run(
            [*create, "--channel", "conda-forge", "minio-server", "awscli=2"], check=True
        )
    if not AZURITE.exists():
        # Later versions need Node.js 22.
        options = ["--prefix", str(_HOME / "npm"), "--ignore-scripts", "--no-audit", "--no-fund"]
        subprocess.run(["npm", "install", "--loglevel=error", *options, "azurite@3.35"], check=True)


if __name__ == "__main__":
    install()
    sys.exit(seaweed.find() is None)
