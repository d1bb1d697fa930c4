"""The sbatch scripts of a run, and what Slurm knows of them."""

import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path

from hubert_lightning.errors import UserError
from hubert_lightning.pipeline.slurm.site import Resources, Site, resources_for
from hubert_lightning.runs.lenders import gone_message, maker_elsewhere, missing_borrowed
from hubert_lightning.runs.stages import LOG_FILE, SCRIPT_FILE, SHARDED, Run, Stage
from hubert_lightning.settings.classes import import_variables
from hubert_lightning.system import slurm
from hubert_lightning.system.files import fingerprint
from hubert_lightning.training.wandb_run import job_variables

JOB_FILE = "job.txt"
ENDED = (
    "COMPLETED",
    "FAILED",
    "CANCELLED",
    "TIMEOUT",
    "OUT_OF_MEMORY",
    "NODE_FAIL",
    "BOOT_FAIL",
    "DEADLINE",
    "PREEMPTED",
)


@dataclass(frozen=True)
class Job:
    stage: Stage
    name: str
    path: Path
    script: str


@dataclass(frozen=True)
class QueueEntry:
    id: str
    """Of the job, or of the whole array."""
    state: str
    reason: str

    @property
    def is_active(self) -> bool:
        return self.state not in ENDED


def job_names(run: Run, stage: Stage) -> list[str]:
    """Jobs are found by name, so that one is never lost between being submitted and being noted down."""
    name = f"{stage.name}-{fingerprint(str(run.folder))[:8]}"
    return [f"{name}.shards", name] if stage.kind in SHARDED else [name]


def jobs_of(run: Run, stage: Stage, site: Site) -> list[Job]:
    """A sharded stage is an array, and then a small job that writes the index."""
    resources, notes = resources_for(stage, site), run.notes(stage)
    *array, name = job_names(run, stage)
    command = f"-m hubert_lightning stage {shlex.quote(str(run.folder))} {stage.name}"
    log = f"--output=stages/{stage.name}/{LOG_FILE}"
    jobs = []
    if array:
        options = [log, f"--array=0-{resources.array - 1}"]
        arguments = f'{command} --task "$SLURM_ARRAY_TASK_ID" --tasks {resources.array}'
        jobs.append(
            Job(stage, array[0], notes / "shards.sbatch", script(array[0], resources, options, arguments, warn=True))
        )
        resources = site["evaluate"]
    if stage.kind == "train":
        command += f" --devices {resources.tasks_per_node} --nodes {resources.nodes}"
    text = script(name, resources, [log], command, warn=stage.kind == "train", ranks=stage.kind == "train")
    return [*jobs, Job(stage, name, notes / SCRIPT_FILE, text)]


def script(
    name: str, resources: Resources, options: list[str], arguments: str, warn: bool = False, ranks: bool = False
) -> str:
    gres = ":".join(filter(None, ["gpu", resources.gpu_type, str(resources.gpus)]))
    values = {
        "job-name": name,
        "partition": resources.partition,
        "account": resources.account,
        "time": resources.time,
        "nodes": resources.nodes if ranks else 1,
        "ntasks-per-node": resources.tasks_per_node if ranks else 1,
        "cpus-per-task": resources.cpus,
        "gres": gres if resources.gpus else None,
        "mem": resources.memory,
        "signal": f"USR1@{resources.warning_seconds}" if warn else None,
    }
    options = [
        *(f"--{key}={value}" for key, value in values.items() if value),
        *options,
        "--open-mode=append",
        "--requeue",
    ]
    # Without --export=ALL, a job submitted with --export=NONE would keep what `setup` sets from Python.
    srun = f"srun --export=ALL --cpus-per-task={resources.cpus} --kill-on-bad-exit"
    lines = ["#!/bin/bash", *(f"#SBATCH {option}" for option in (*options, *resources.sbatch)), "", "set -e"]
    lines += [f"export {name}={shlex.quote(value)}" for name, value in (job_variables() | import_variables()).items()]
    return "\n".join([*lines, *resources.setup, f"exec {srun} {shlex.quote(resources.python)} {arguments}", ""])


def queue(run: Run) -> dict[str, list[QueueEntry]]:
    """By job name, the newest job that Slurm still remembers, with an entry for each task of an array."""
    if not shutil.which("squeue") or not any((run.notes(stage) / JOB_FILE).exists() for stage in run.stages):
        return {}
    names = ",".join(name for stage in run.stages for name in job_names(run, stage))
    listing = slurm.call(
        "squeue", "--all", "--noheader", "--states=all", f"--name={names}", "--sort=V,i", "--format=%j|%F|%T|%r"
    )
    entries: dict[str, list[QueueEntry]] = {}
    for name, *fields in (line.split("|", 3) for line in listing.splitlines() if "|" in line):
        entries.setdefault(name, []).append(QueueEntry(*fields))
    newest = {name: max((each.is_active, int(each.id)) for each in found)[1] for name, found in entries.items()}
    return {name: [each for each in found if int(each.id) == newest[name]] for name, found in entries.items()}


def active_jobs(run: Run) -> dict[str, str]:
    """The id of each job that is queued or running, by name."""
    return {name: entries[0].id for name, entries in queue(run).items() if any(entry.is_active for entry in entries)}


def is_queued(run: Run, stage: Stage, active: dict[str, str]) -> bool:
    return any(name in active for name in job_names(run, stage))


def lenders_jobs(run: Run, stage: Stage, can_wait: bool = True) -> list[str]:
    """The ids of other runs' jobs that are to make what a stage borrows. It is refused if no job will."""
    ids = []
    for path in missing_borrowed(run, stage):
        if not (maker := maker_elsewhere(path)):
            raise UserError(gone_message(stage, path))
        lender, making = maker
        job = active_jobs(lender).get(job_names(lender, making)[-1])
        if job and can_wait:
            ids.append(job)
        elif not Path(path).exists():  # its job may have ended just now
            remedy = "Wait for it, or add --slurm to queue behind it" if job else "Run or submit that run first"
            raise UserError(
                f"{stage.name} needs {Path(path).parent}, which {making.name} of {lender.folder} has yet to make. "
                f"{remedy}."
            )
    return list(dict.fromkeys(ids))
