"""How far a run has come."""

from datetime import timedelta
from pathlib import Path
from typing import Any

from hubert_lightning.pipeline.slurm.jobs import JOB_FILE, QueueEntry, job_names, queue
from hubert_lightning.runs.lenders import gone_message, maker_elsewhere, missing_borrowed
from hubert_lightning.runs.stages import ERROR_FILE, LOG_FILE, PROGRESS_FILE, Run, Stage
from hubert_lightning.system.files import has_writer, read_json


def status(folder: Path) -> list[dict[str, Any]]:
    """Show each stage's state, job, progress and time left, and for a failed or outdated one the cause.

    Args:
        folder: The run.
    """
    run = Run.open(folder)
    known = queue(run)
    rows: dict[str, dict[str, Any]] = {}
    blamed: dict[str, str] = {}  # for each stage that has failed, or cannot start because one has, that one
    for stage in run.stages:
        row = rows[stage.name] = _row(
            run, stage, [each for name in job_names(run, stage) for each in known.get(name, [])]
        )
        failed = [blamed[each.name] for each in run.needs(stage) if each.name in blamed]
        if row["state"] == "failed":
            blamed[stage.name] = stage.name
        elif failed and row["state"] in ("cancelled", "waiting", "stopped") and stage.kind != "report":
            blamed[stage.name], row["cause"] = failed[0], f"It needs {failed[0]}, which failed."
    return list(rows.values())


def _row(run: Run, stage: Stage, entries: list[QueueEntry]) -> dict[str, Any]:
    notes = run.notes(stage)
    state, cause = _state(run, stage, entries)
    jobs = list(dict.fromkeys(entry.id for entry in entries)) or run.note(stage, JOB_FILE).split()
    row = {"stage": stage.name, "state": state, "job": ",".join(jobs) or None, "progress": None, "time_left": None}
    if state != "done" and (notes / PROGRESS_FILE).exists():
        progress = read_json(notes / PROGRESS_FILE)
        row["progress"] = "{done}/{total} {unit}".format(**progress)
        if len(jobs) > 1:
            row["progress"] = f"{row['progress']} in task 0"
        row["time_left"] = str(timedelta(seconds=progress["seconds_left"]))
    if state in ("queued", "cancelled", "waiting") and not cause:
        cause = _unmade_elsewhere(run, stage)
    return row | {"cause": cause, "log": str(notes / LOG_FILE) if state == "failed" else None}


def _state(run: Run, stage: Stage, entries: list[QueueEntry]) -> tuple[str, str | None]:
    notes, states = run.notes(stage), [entry.state for entry in entries]
    is_written_again = stage.kind == "report" and "PENDING" in states
    if run.is_done(stage) and not is_written_again:
        return "done", None
    if "RUNNING" in states or has_writer(notes):
        return "running", None
    if not any(entry.is_active for entry in entries) and (cause := run.outdated().get(stage.name)):
        return "outdated", cause
    failures = [
        entry.state for entry in entries if not entry.is_active and entry.state not in ("COMPLETED", "CANCELLED")
    ]
    waiting = [entry.reason for entry in entries if entry.is_active]
    if waiting and not failures:  # a pre-empted rank may have left an error behind
        return "queued", None if waiting[0] in ("None", "Dependency") else waiting[0]
    if cause := run.note(stage, ERROR_FILE):
        return "failed", cause
    if failures:
        return "failed", " ".join([f"SLURM reports {failures[0]}.", *run.note(stage, LOG_FILE).splitlines()[-1:]])
    if "CANCELLED" in states:
        return "cancelled", None
    return "stopped" if run.has_begun(stage) or (notes / LOG_FILE).exists() else "waiting", None


def _unmade_elsewhere(run: Run, stage: Stage) -> str | None:
    missing = missing_borrowed(run, stage)
    if missing and (maker := maker_elsewhere(missing[-1])):
        return f"It needs {maker[1].name} of {maker[0].folder}."
    return gone_message(stage, missing[-1]) if missing else None
