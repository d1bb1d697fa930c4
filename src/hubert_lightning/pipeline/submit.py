"""Submitting a run to SLURM as a chain of jobs."""

import logging
from pathlib import Path

from hubert_lightning import slurm
from hubert_lightning.errors import UserError
from hubert_lightning.files import write_text
from hubert_lightning.pipeline.execute import ERROR_FILE
from hubert_lightning.pipeline.jobs import JOB_FILE, Job, QueueEntry, active_jobs, jobs_of, queue
from hubert_lightning.pipeline.site import Site
from hubert_lightning.pipeline.stages import Run

log = logging.getLogger(__name__)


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
            slurm.call("sbatch", "--test-only", f"--chdir={run.folder}", str(job.path))
        except UserError as error:
            raise UserError(f"SLURM would not accept {job.path}, so check the site. {error}") from None
    known, previous, chain_is_new = queue(run), None, False
    for position, job in enumerate(jobs):
        entries = known.get(job.name, [])
        active = any(entry.is_active for entry in entries)
        if active and chain_is_new:  # it waits for a job that has been replaced
            slurm.call("scancel", entries[0].id)
        elif active:
            log.info("%s is job %s already", job.name, entries[0].id)
            previous = entries[0].id
            continue
        elif not chain_is_new and _has_handed_over(jobs[position:], known):
            continue
        (run.notes(job.stage) / ERROR_FILE).unlink(missing_ok=True)
        (run.notes(job.stage) / JOB_FILE).touch()
        after = [f"--dependency=afterok:{previous}", "--kill-on-invalid-dep=yes"] if previous else []
        previous = slurm.call("sbatch", "--parsable", f"--chdir={run.folder}", *after, str(job.path)).split(";")[0]
        write_text(run.notes(job.stage) / JOB_FILE, previous)
        chain_is_new = True


def _has_handed_over(jobs: list[Job], known: dict[str, list[QueueEntry]]) -> bool:
    """Whether the first job has succeeded and the next is under way, as when an array's index is being written."""
    succeeded = all(entry.state == "COMPLETED" for entry in known.get(jobs[0].name, []))
    return succeeded and any(entry.is_active for job in jobs[1:2] for entry in known.get(job.name, []))


def cancel(folder: Path) -> str:
    """Cancel a run's queued and running jobs. Training saves first, and submitting again continues it.

    Args:
        folder: The run.
    """
    ids = list(active_jobs(Run.open(folder)).values())
    if ids:
        slurm.call("scancel", *ids)
    return f"Cancelled {len(ids)} jobs."
