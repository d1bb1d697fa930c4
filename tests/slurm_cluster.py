"""A real Slurm with two nodes, private to the tests and listening on loopback only."""

import contextlib
import getpass
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path
from unittest import mock

NODES = ("127.0.0.1", "127.0.0.2")  # jobs resolve node names as host names
SEARCH_PATH = f"{os.environ['PATH']}:/usr/sbin"


def is_installed():
    return all(shutil.which(name, path=SEARCH_PATH) for name in ("munged", "slurmctld", "slurmd", "sbatch"))


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.2)
    return result


def ask(*command):
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.split()


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def _configuration(folder):
    controller, *ports = _free_ports(1 + len(NODES))
    settings = {
        "ClusterName": "tests",
        "SlurmctldHost": "localhost(127.0.0.1)",
        "SlurmctldPort": controller,
        "CommunicationParameters": "NoCtldInAddrAny,NoInAddrAny",
        "SlurmUser": getpass.getuser(),
        "SlurmdUser": getpass.getuser(),
        "AuthInfo": f"socket={folder}/munge.socket,cred_expire=5",  # also how long a requeued job waits
        "StateSaveLocation": folder / "state",
        "SlurmdSpoolDir": folder / "spool-%n",
        "SlurmctldPidFile": folder / "controller.pid",
        "SlurmdPidFile": folder / "node-%n.pid",
        "MailProg": "/bin/true",
        "MpiDefault": "none",
        "ProctrackType": "proctrack/linuxproc",
        "TaskPlugin": "task/none",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CPU",
        "SchedulerParameters": "batch_sched_delay=0,sched_interval=1,bf_interval=1",
        "SlurmdParameters": "config_overrides",
        "ReturnToService": 2,
        "KillWait": 20,
        "MinJobAge": 3600,
        "PreemptType": "preempt/partition_prio",
        "PreemptMode": "REQUEUE",
    }
    lines = [f"{name}={value}" for name, value in settings.items()]
    for node, port in zip(NODES, ports, strict=True):
        lines.append(f"NodeName={node} NodeHostname=localhost NodeAddr=127.0.0.1 Port={port} CPUs=8 RealMemory=8000")
    lines.append("PartitionName=shared Nodes=ALL Default=YES PriorityTier=1")
    lines.append("PartitionName=secret Nodes=ALL Hidden=YES")
    lines.append("PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF")
    return "\n".join([*lines, ""])


@contextlib.contextmanager
def running():
    """Sets SLURM_CONF while the cluster is up."""
    assert socket.gethostbyname(socket.gethostname()) == "127.0.0.1", "the daemons bind to this machine's own name"
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm")))
        folder.chmod(0o755)  # munged insists
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(secrets.token_bytes(128))
        (folder / "plugstack.conf").touch()
        (folder / "slurm.conf").write_text(_configuration(folder))
        stack.enter_context(mock.patch.dict(os.environ, SLURM_CONF=str(folder / "slurm.conf")))
        log = stack.enter_context((folder / "daemons.log").open("w"))

        def start(program, *arguments):
            daemon = subprocess.Popen([shutil.which(program, path=SEARCH_PATH), *arguments], stdout=log, stderr=log)
            stack.callback(daemon.wait)
            stack.callback(daemon.terminate)

        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        start("munged", "--foreground", "--origin=127.0.0.1", f"--socket={folder}/munge.socket", *files)
        wait_until((folder / "munge.socket").exists, 20)
        start("slurmctld", "-D")
        for node in NODES:
            start("slurmd", "-D", "-N", node)
        wait_until(lambda: set(ask("sinfo", "--noheader", "--format=%T")) == {"idle"}, 40)
        try:
            yield
        finally:
            ask("scancel", f"--user={getpass.getuser()}")
            wait_until(lambda: not ask("squeue", "--all", "--noheader"), 60)
