"""Submitting a run to SLURM as a chain of jobs."""

import logging
import time
from itertools import zip_longest
from pathlib import Path

from hubert_lightning.errors import UserError
from hubert_lightning.pipeline.code_record import record_code
from hubert_lightning.pipeline.execute import ERROR_FILE, WANDB_FALLBACK_FILE
from hubert_lightning.pipeline.slurm.jobs import JOB_FILE, Job, QueueEntry, active_jobs, jobs_of, queue
from hubert_lightning.pipeline.slurm.site import Site
from hubert_lightning.runs.stages import Run
from hubert_lightning.system import slurm
from hubert_lightning.system.files import write_text

log = logging.getLogger(__name__)

SETTLING_SECONDS = 40


def write_scripts(run: Run, site: Site) -> list[Job]:
    """The jobs that are still needed, in order."""
    if all(map(run.is_done, run.stages)):
        return []
    wanted = [stage for stage in run.stages if not run.is_done(stage) or stage.kind == "report"]
    jobs = [job for stage in wanted for job in jobs_of(run, stage, site)]
    for job in jobs:
        write_text(job.path, job.script)
    return jobs


def submit(run: Run, site: Site) -> None:
    jobs = write_scripts(run, site)
    for job in jobs:  # so that impossible resources are refused before anything is queued
        try:
            slurm.sbatch(job.path, "--test-only", f"--chdir={run.folder}")
        except UserError as error:
            raise UserError(f"SLURM would not accept {job.path}, so check the site. {error}") from None
    known, chain_is_new = _settled_queue(run), False
    record_code(run)
    (run.folder / WANDB_FALLBACK_FILE).unlink(missing_ok=True)
    previous: list[str] = []
    for job, following in zip_longest(jobs, jobs[1:]):
        entries = known.get(job.name, [])
        if any(entry.is_active for entry in entries):
            if not chain_is_new or any(entry.state == "RUNNING" for entry in entries):
                log.info("%s is job %s already", job.name, entries[0].id)
                previous = [*previous * chain_is_new, entries[0].id]
                continue
            slurm.call("scancel", entries[0].id)  # it must wait for a job that is new
        elif following and following.stage is job.stage and not chain_is_new:
            indexing = any(entry.is_active for entry in known.get(following.name, []))
            if indexing and all(entry.state == "COMPLETED" for entry in entries):
                continue
        (run.notes(job.stage) / ERROR_FILE).unlink(missing_ok=True)
        (run.notes(job.stage) / JOB_FILE).touch()
        after = [f"--dependency=afterok:{':'.join(previous)}", "--kill-on-invalid-dep=yes"] if previous else []
        answer = slurm.sbatch(job.path, "--parsable", f"--chdir={run.folder}", *after)
        previous, chain_is_new = [answer.split(";")[0]], True
        write_text(run.notes(job.stage) / JOB_FILE, previous[0])


def _settled_queue(run: Run) -> dict[str, list[QueueEntry]]:
    """The queue, once it has no job that is still active but bound to fail. A chain that waited for one would die."""
    deadline = time.monotonic() + SETTLING_SECONDS
    while True:
        known = queue(run)
        ending = [
            entries[0].id
            for entries in known.values()
            if any(entry.is_active for entry in entries)
            and any(
                entry.state == "COMPLETING" or not (entry.is_active or entry.state == "COMPLETED") for entry in entries
            )
        ]
        if not ending:
            return known
        if time.monotonic() > deadline:
            raise UserError(f"Job {ending[0]} is ending, or has a failed task. Wait for it, or run `hubert cancel`.")
        time.sleep(2)


def cancel(folder: Path) -> str:
    """Cancel a run's queued and running jobs. Training saves first, and submitting again continues it.

    Args:
        folder: The run.
    """
    ids = list(active_jobs(Run.open(folder)).values())
    if ids:
        slurm.call("scancel", *ids)
    return f"Cancelled {len(ids)} jobs."
