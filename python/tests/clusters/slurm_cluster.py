"""A real Slurm of one node, and the jobs that the tests give it."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

PROGRAM = Path(__file__).with_name("slurm_job.py")
CPUS = 140
"""More than the node has. Two jobs of 100 cannot run at once, and small ones fit beside either."""


def eventually(look, what, seconds=480):
    end = time.monotonic() + seconds
    while not (found := look()):
        assert time.monotonic() < end, f"gave up waiting until {what()}"
        time.sleep(0.5)
    return found


class Cluster:
    """Jobs in the partition `urgent` preempt those in `cheap`, and never those in `safe`."""

    def __init__(self, home, port, preemption):
        host = socket.gethostname().partition(".")[0]
        for folder in ("controller", "node"):
            (home / folder).mkdir()
        (key := home / "munge.key").write_bytes(os.urandom(256))
        key.chmod(0o600)
        settings = {
            "ClusterName": f"cluster{port}",
            "SlurmctldHost": f"{host}(127.0.0.1)",
            "SlurmctldPort": port,
            "SlurmdPort": port + 1,
            "CommunicationParameters": "NoInAddrAny,NoCtldInAddrAny",
            # A requeued job waits until its old credential has expired.
            "AuthInfo": f"cred_expire=8,socket={home}/munge.socket",
            "StateSaveLocation": home / "controller",
            "SlurmdSpoolDir": home / "node",
            **{f"{d}PidFile": home / f"{d}.pid" for d in ("Slurmctld", "Slurmd")},
            **{f"{d}LogFile": home / f"{d}.log" for d in ("Slurmctld", "Slurmd")},
            "ProctrackType": "proctrack/linuxproc",
            "SlurmdParameters": "config_overrides",
            "SchedulerParameters": "batch_sched_delay=0,sched_interval=1",
            "SelectType": "select/cons_tres",
            "SelectTypeParameters": "CR_CPU",
            "PreemptType": "preempt/partition_prio",
            "PreemptMode": "REQUEUE",
            "MinJobAge": 3600,
            "MailProg": "/bin/true",
            "NodeName": f"{host} NodeAddr=127.0.0.1 CPUs={CPUS}",
        }
        partitions = {
            "safe": "Default=YES PreemptMode=OFF",
            "cheap": preemption,
            "urgent": "PriorityTier=5 PreemptMode=OFF",
        }
        lines = [f"{name}={value}" for name, value in settings.items()]
        lines += [f"PartitionName={name} Nodes=ALL {rest}" for name, rest in partitions.items()]
        (home / "slurm.conf").write_text("\n".join([*lines, ""]))
        self.home = home
        self.variables = os.environ | {
            "SLURM_CONF": str(home / "slurm.conf"),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        }
        kinds = ("key", "pid", "log", "seed")
        files = [f"--{kind}-file={home}/munge.{kind}" for kind in kinds]
        subprocess.run(["munged", "-f", f"--socket={home}/munge.socket", *files], check=True)
        for daemon in ("slurmctld", "slurmd"):
            subprocess.run([daemon], env=self.variables, check=True)
        eventually(lambda: "idle" in self.call("sinfo", "-h", "-o%T"), lambda: "it is up", 60)

    def call(self, *words, cwd=None):
        words = list(map(str, words))
        ran = subprocess.run(words, env=self.variables, cwd=cwd, capture_output=True, text=True)
        assert ran.returncode == 0, ran
        return ran.stdout.strip()

    def submit(self, name, *words):
        """Gives `sbatch` these words, in a new folder."""
        (folder := self.home / name).mkdir()
        output = ["--output=output", "--open-mode=append"]
        return Job(self, self.call("sbatch", "--parsable", *output, *words, cwd=folder), folder)

    def preempt(self):
        urgent = ["--partition=urgent", "--cpus-per-task=100", "--output=/dev/null"]
        self.call("sbatch", *urgent, "--wrap=true")


class Job:
    def __init__(self, cluster, name, folder):
        self.cluster, self.name, self.folder = cluster, name, folder

    def task(self, number):
        return Job(self.cluster, f"{self.name}_{number}", self.folder / str(number))

    def field(self, name):
        return self.cluster.call("squeue", "-h", "-tall", f"-j{self.name}", f"-O{name}:200")

    def read(self, file):
        return (self.folder / file).read_text() if (self.folder / file).exists() else ""

    def steps(self):
        """Each step that the program began, as its allocation's number and its own."""
        return [tuple(map(int, line.split())) for line in self.read("steps").splitlines()]

    def wait(self, look):
        eventually(look, lambda: f"{self.folder} gets there:\n{self.read('output')}")

    def end(self):
        """Waits for the end, and returns the last state and how often the job was requeued."""
        self.wait(lambda: self.field("State") not in ("PENDING", "RUNNING", "COMPLETING"))
        print(self.read("output"))
        return self.field("State"), int(self.field("RestartCnt"))

    def stepkeep(self, *words):
        return json.loads(self.cluster.call("stepkeep", "--json", *words, cwd=self.folder))

    def events(self, name):
        events = self.stepkeep("log", "ckpt")["events"]
        return [event for event in events if event["event"] == name]
