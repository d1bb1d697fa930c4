"""Talking to Slurm. Arguments go as a list, never through a shell."""

import logging
import os
import shlex
import signal
import subprocess
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from hubert_lightning.errors import UserError
from hubert_lightning.system.signals import received_signals

log = logging.getLogger(__name__)

# These would filter or reword Slurm's answers, change what kind of job is made, or lead it to this machine's wandb.
NEVER_PASSED = (
    "SQUEUE_",
    "SCANCEL_",
    "SLURM_TIME_FORMAT",
    "SBATCH_ARRAY_INX",
    "SBATCH_ERROR",
    "SBATCH_WAIT",
    "WANDB_SERVICE",
)
# Inside a job these describe that job. A new one would inherit those that Slurm does not set for it.
OF_THIS_JOB = (
    "SLURM_",
    "SLURMD_",
    "SRUN_",
    "PMI_",
    "PMIX_",
    "MASTER_",
    "RANK",
    "LOCAL_RANK",
    "NODE_RANK",
    "WORLD_SIZE",
)
OF_THE_CLUSTER = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")


def call(*command: str) -> str:
    try:
        result = subprocess.run(command, capture_output=True, text=True, check=False, env=_environment())
    except FileNotFoundError:
        raise UserError(f"{command[0]} was not found. Run this on a machine that can submit to SLURM.") from None
    if result.returncode:
        raise UserError(f"{command[0]} failed: {' '.join(result.stderr.split())}")
    return result.stdout.strip()


def _environment() -> dict[str, str]:
    unwanted = (*NEVER_PASSED, *OF_THIS_JOB) if own_job() else NEVER_PASSED
    names, prefixes = set(unwanted), tuple(name for name in unwanted if name.endswith("_"))
    return {
        name: value
        for name, value in os.environ.items()
        if name in OF_THE_CLUSTER or not (name in names or name.startswith(prefixes))
    }


def sbatch(script: Path, *options: str) -> str:
    """The script's own options are repeated as arguments, because SBATCH_* variables outrank #SBATCH lines."""
    if "SBATCH_CLUSTERS" in os.environ:
        raise UserError("Jobs sent to another cluster could not be followed. Unset SBATCH_CLUSTERS, and submit there.")
    lines = [line.removeprefix("#SBATCH ") for line in script.read_text().splitlines() if line.startswith("#SBATCH ")]
    return call("sbatch", *(word for line in lines for word in shlex.split(line, comments=True)), *options, str(script))


def own_job() -> str | None:
    """The job or array task that this process belongs to."""
    if "SLURM_ARRAY_TASK_ID" in os.environ:  # the plain id of an array's last task stands for the whole array
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID")


def requeue_if_due(time_is_up: bool) -> None:
    """Requeue at the time limit's warning and during a pre-emption's grace time, but not after `scancel`.

    Slurm itself requeues a job that it pre-empts without grace.
    """
    if not (job := own_job()):
        return
    try:
        state = call("squeue", "--all", "--noheader", f"--jobs={job}", "--Format=State,PreemptTime").split()
        if state[:1] == ["RUNNING"] and (time_is_up or state[-1][0].isdigit()):
            log.info("Requeueing job %s", job)
            call("scontrol", "requeue", job)
    except UserError as error:
        log.warning("The job was not requeued, so submit it again. %s", error)


@contextmanager
def requeueing_on(numbers: Iterable[signal.Signals]) -> Iterator[None]:
    """For work that has nothing to save. If it merely died in a grace time, Slurm would count the job as failed."""
    with ExitStack() as stack:
        for number in numbers:
            stack.callback(signal.signal, number, signal.signal(number, _requeue_now))
            if number in received_signals:
                _requeue_now(number, None)
        try:
            yield
        except SystemExit as stop:
            if stop.code == 128 + signal.SIGTERM:  # in its last update, training only saves and exits
                requeue_if_due(time_is_up=False)
            raise


def _requeue_now(number: int, _frame: object) -> None:
    for other in (signal.SIGTERM, signal.SIGUSR1):  # requeueing sends another
        signal.signal(other, signal.SIG_IGN)
    requeue_if_due(time_is_up=number == signal.SIGUSR1)
    os._exit(128 + number)
