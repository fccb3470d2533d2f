"""A job whose steps mostly sleep, and whose output depends on every one of them."""

import argparse
import hashlib
import os
import random
import time
from pathlib import Path

import stepkeep

parser = argparse.ArgumentParser()
parser.add_argument("--root", default="ckpt")
parser.add_argument("--device-check", default="strict")
parser.add_argument("--steps", type=int, default=3)
parser.add_argument("--seconds", type=float, default=0)
parser.add_argument("--deadline", default="auto")
parser.add_argument("--mirror")
parser.add_argument("--hang", help="the step that never ends, or `export`")
parser.add_argument("--always", action="store_true", help="hang in every attempt, not just one")
args = parser.parse_args()


def hang_if(place):
    if args.hang == str(place) and (args.always or not Path("hung").exists()):
        Path("hung").write_text(str(os.getpid()))
        time.sleep(3600)


def fail_if(place):
    """Fails once, if a file says so."""
    for how in ("raise", "kill"):
        if (file := Path(f"{how}-{place}")).exists():
            file.unlink()
            assert how == "kill", "a passing failure"
            os.kill(os.getpid(), 9)


random.seed(0)
fail_if("load")
with stepkeep.Run(
    args.root,
    device_check=args.device_check,
    deadline=args.deadline,
    deadline_margin=20,
    mirror=args.mirror,
    stop_signals=["TERM", "INT", "USR2"],
) as run:
    fail_if("open")
    run.start(args.steps)
    for step in run:
        with open("steps", "a") as steps:
            print(os.environ.get("SLURM_RESTART_COUNT", 0), step.index, file=steps)
        hang_if(step.index)
        fail_if(step.index)
        time.sleep(args.seconds)
        digest = hashlib.sha256(run.state.get("digest", b"") + random.randbytes(8)).digest()
        run.state["digest"] = run.artifacts[step.name] = digest
hang_if("export")
Path("result").write_text("".join(run.artifacts[str(i)].read().hex() for i in range(args.steps)))
