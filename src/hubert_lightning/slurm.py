"""Talking to Slurm. Arguments go as a list, never through a shell."""

import logging
import os
import subprocess

from hubert_lightning.errors import UserError

log = logging.getLogger(__name__)


def call(*command: str) -> str:
    try:
        result = subprocess.run(command, capture_output=True, text=True, check=False)
    except FileNotFoundError:
        raise UserError(f"{command[0]} was not found. Run this on a machine that can submit to SLURM.") from None
    if result.returncode:
        raise UserError(f"{command[0]} failed: {' '.join(result.stderr.split())}")
    return result.stdout.strip()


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
        state = call("squeue", "--noheader", f"--jobs={job}", "--Format=State,PreemptTime").split()
        if state[:1] == ["RUNNING"] and (time_is_up or state[-1][0].isdigit()):
            log.info("Requeueing job %s", job)
            call("scontrol", "requeue", job)
    except UserError as error:
        log.warning("The job was not requeued, so submit it again. %s", error)
