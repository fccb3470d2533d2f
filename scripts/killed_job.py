"""Checks an installed package: a job is killed, loses its disk, and resumes from its mirror."""

import hashlib
import os
import shutil
import signal
import subprocess
import sys
import time

import stepkeep

STEPS, KILLED_AFTER = 6, 3


def job(*, dies: bool) -> None:
    with stepkeep.Run("ckpt", STEPS, background=False, mirror="./mirror") as run:
        print(run.cursor, flush=True)
        for step in run:
            if dies and step.index == KILLED_AFTER:
                while run.mirrored < KILLED_AFTER:
                    time.sleep(0.01)
                os.kill(os.getpid(), signal.SIGKILL)
            run.state["chain"] = hashlib.sha256(run.state.get("chain", b"")).digest()
            run.artifacts[f"link-{step.index}"] = run.state["chain"]


def attempt(how: str) -> tuple[int, str]:
    ran = subprocess.run([sys.executable, __file__, how], stdout=subprocess.PIPE, timeout=120)
    return ran.returncode, ran.stdout.decode().strip()


def check() -> None:
    assert attempt("dies") == (-signal.SIGKILL, "0")
    shutil.rmtree("ckpt")
    assert attempt("finishes") == (0, str(KILLED_AFTER))
    artifacts, chain = stepkeep.load("ckpt").artifacts, b""
    for index in range(STEPS):
        chain = hashlib.sha256(chain).digest()
        assert artifacts[f"link-{index}"].read() == chain
    subprocess.run(["stepkeep", "verify", "ckpt"], check=True)
    print(f"stepkeep {stepkeep.__version__} resumed a killed job")


if __name__ == "__main__":
    if sys.argv[1:]:
        job(dies=sys.argv[1] == "dies")
    else:
        check()
