"""Submitting a run to SLURM as jobs that each wait for their own inputs."""

import logging
import time
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from hubert_lightning.errors import UserError
from hubert_lightning.pipeline.code_record import record_code
from hubert_lightning.pipeline.execute import WANDB_FALLBACK_FILE
from hubert_lightning.pipeline.slurm.jobs import JOB_FILE, Job, QueueEntry, active_jobs, jobs_of, lenders_jobs, queue
from hubert_lightning.pipeline.slurm.site import Site
from hubert_lightning.runs.stages import ERROR_FILE, Run
from hubert_lightning.system import slurm
from hubert_lightning.system.files import write_text

log = logging.getLogger(__name__)

SETTLING_SECONDS = 40


class Queued(NamedTuple):
    id: str
    is_new: bool
    """Whether the jobs already in the queue may not wait for it yet: it was submitted just now, or by another run."""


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
    known = _settled_queue(run)
    record_code(run)
    (run.folder / WANDB_FALLBACK_FILE).unlink(missing_ok=True)
    awaited: dict[str, list[Queued]] = {}  # by stage, the jobs that must end before its result is there
    for stage, group in groupby(jobs, lambda job: job.stage):
        after = [job for each in run.needs(stage) for job in awaited.get(each.name, [])]
        after += [Queued(job, is_new=True) for job in lenders_jobs(run, stage)]
        own = list(group)
        if len(own) > 1 and not any(each.is_new for each in after) and _only_indexing(own, known):
            del own[0]
        for job in own:
            after = _queue(run, job, known.get(job.name, []), list(dict.fromkeys(after)))
        awaited[stage.name] = after


def _only_indexing(jobs: list[Job], known: dict[str, list[QueueEntry]]) -> bool:
    array, index = (known.get(job.name, []) for job in jobs)
    return any(entry.is_active for entry in index) and all(entry.state == "COMPLETED" for entry in array)


def _queue(run: Run, job: Job, entries: list[QueueEntry], after: list[Queued]) -> list[Queued]:
    """Submit a job unless it is in the queue. Returns what the jobs that need its result must wait for."""
    kind = "afterany" if job.stage.kind == "report" else "afterok"
    dependency = ":".join([kind, *(each.id for each in after)])
    if any(entry.is_active for entry in entries):
        present, new = Queued(entries[0].id, is_new=False), [each for each in after if each.is_new]
        is_running = any(entry.state == "RUNNING" for entry in entries)
        if not new or (is_running and job.stage.kind != "report") or _wait_instead(present.id, dependency):
            log.info("%s is job %s already", job.name, present.id)
            return [present, *new] if is_running else [present]
        slurm.call("scancel", present.id)
    (run.notes(job.stage) / ERROR_FILE).unlink(missing_ok=True)
    (run.notes(job.stage) / JOB_FILE).touch()
    options = ["--kill-on-invalid-dep=yes", *([f"--dependency={dependency}"] if after else [])]
    number = slurm.sbatch(job.path, "--parsable", f"--chdir={run.folder}", *options).split(";")[0]
    write_text(run.notes(job.stage) / JOB_FILE, number)
    return [Queued(number, is_new=True)]


def _wait_instead(job: str, dependency: str) -> bool:
    """A job that keeps its id keeps its place in the queue, and other runs' jobs may be waiting for it."""
    try:
        slurm.call("scontrol", "update", f"JobId={job}", f"Dependency={dependency}")
    except UserError:  # it has started or ended in the meantime
        return False
    return True


def _settled_queue(run: Run) -> dict[str, list[QueueEntry]]:
    """The queue, once it has no job that is still active but bound to fail. A job that waited for one would die."""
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
