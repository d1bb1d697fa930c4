"""Running one stage."""

import logging
import signal
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from hubert_lightning.corpus.writer import Part
from hubert_lightning.errors import UserError
from hubert_lightning.pipeline.code_record import require_recorded_code
from hubert_lightning.pipeline.redo import begin
from hubert_lightning.runs.lenders import require_borrowed
from hubert_lightning.runs.stages import ERROR_FILE, PROGRESS_FILE, Run, Stage
from hubert_lightning.settings.reading import merged
from hubert_lightning.system.files import atomic_write, remove_partials, sole_writer, write_text
from hubert_lightning.system.progress import Progress
from hubert_lightning.system.ranks import launch_rank
from hubert_lightning.system.slurm import requeueing_on
from hubert_lightning.training import wandb_run
from hubert_lightning.training.attempts import recorded_attempt
from hubert_lightning.training.wandb_trial import Trial

log = logging.getLogger(__name__)

WANDB_FALLBACK_FILE = "stages/wandb-fallback.txt"


def stage(
    folder: Path, name: str, task: int = 0, tasks: int | None = None, devices: int | None = None, nodes: int = 1
) -> None:
    """Run one stage of a run that `hubert run` has planned.

    Args:
        folder: The run.
        name: The stage.
        task: This task's number in a job array.
        tasks: The size of the job array. Running the stage without it then finishes the shards' index.
        devices: Devices per node, for training.
        nodes: Nodes, for training.
    """
    run = Run.open(folder)
    chosen = run.stage(name)
    resources = {"devices": devices, "num_nodes": nodes} if devices else {}
    # The Trainer takes these signals over once it has something to save. It acts on an early SIGUSR1 after one update.
    with requeueing_on([signal.SIGTERM] if chosen.kind == "train" else [signal.SIGTERM, signal.SIGUSR1]):
        execute(run, chosen, Part(task, tasks) if tasks else None, resources)


def execute(run: Run, stage: Stage, part: Part | None = None, resources: dict[str, int] | None = None) -> None:
    if run.is_done(stage) and stage.kind != "report":
        return
    logs = part is None and stage.kind != "report" and launch_rank() == 0
    tracking = wandb_run.for_stage(run.folder / WANDB_FALLBACK_FILE) if logs else nullcontext()
    # In a sweep, the plain keys such as valid/loss are those of the run's last training stage.
    prefix = "" if run.model in stage.outputs else f"{stage.part}/"
    with _recording(run.notes(stage), part), tracking, Trial.stage(prefix), chdir(run.folder):
        require_recorded_code(run)
        require_borrowed(run, stage)
        begin(run, stage)
        # The Trainer records its own attempts, and a report may be written again at any time.
        with nullcontext() if stage.kind in ("train", "report") else recorded_attempt(run.notes(stage)):
            results = [_call(run, stage, arguments, part, resources or {}) for arguments in stage.calls]
        if part is None and stage.kind not in ("train", "report"):
            _track(run, stage, results)


@contextmanager
def _recording(notes: Path, part: Part | None) -> Iterator[None]:
    """Leave what `hubert status` reads: a lock while running, the progress, and the cause of a failure."""
    with ExitStack() as stack:
        if launch_rank() == 0 and part is None:
            stack.enter_context(sole_writer(notes))
            remove_partials(notes)
            (notes / ERROR_FILE).unlink(missing_ok=True)
        if launch_rank() == 0 and (part is None or part.index == 0):
            Progress.status_file = notes / PROGRESS_FILE
            stack.callback(setattr, Progress, "status_file", None)
        try:
            yield
        except Exception as error:
            # The first rank to fail knows the cause. The others only see it go.
            if not (notes / ERROR_FILE).exists():
                cause = str(error) if isinstance(error, UserError) else traceback.format_exception_only(error)[0]
                write_text(notes / ERROR_FILE, " ".join(cause.split()))
            raise


def _call(
    run: Run, stage: Stage, arguments: dict[str, Any], part: Part | None, resources: dict[str, int]
) -> dict[str, Any]:
    """Returns the figures to log. Each kind imports only what it needs: an array task of `prepare` loads no torch."""
    match stage.kind:
        case "prepare":
            from hubert_lightning.prepare.prepare import prepare

            corpus = prepare(**arguments, part=part)
            return {"hours": corpus.header["seconds"] / 3600, "rejects": corpus.header["rejects"]} if corpus else {}
        case "cluster":
            from hubert_lightning.pipeline.unit_stages import cluster_stage, copy_stage

            if "copy_of" in arguments:
                return copy_stage(arguments["copy_of"], arguments["fingerprint"], arguments["codebook"])
            return cluster_stage(**arguments)
        case "label":
            from hubert_lightning.units.label import label

            labels = label(**arguments, part=part)
            return {name: labels.header[name] for name in ("used_units", "entropy_bits")} if labels else {}
        case "evaluate":
            from hubert_lightning.pipeline.unit_stages import evaluate_stage

            return evaluate_stage(**arguments)
        case "measure":
            from hubert_lightning.pipeline.measure_stage import measure

            return measure(arguments["command"], arguments["folder"], arguments["subject"], arguments["arguments"])
        case "train":
            from hubert_lightning.fit.lightning_cli import fit

            wandb = {"group": run.group, "name": stage.name}
            fit(merged({"trainer": {"wandb": wandb}}, arguments, {"trainer": resources}))
            return {}
        case "report":
            from hubert_lightning.report.report import report

            log.info("The report is %s", report(run.folder))
            return {}


def _track(run: Run, stage: Stage, results: list[dict[str, Any]]) -> None:
    from hubert_lightning.training.tracking import Tracker, WandbConfig

    config = replace(WandbConfig(group=run.group), **run.wandb)
    tracker = Tracker(run.notes(stage), replace(config, name=stage.name))
    for number, (arguments, figures) in enumerate(zip(stage.calls, results, strict=True)):
        numbers = {f"{stage.kind}/{name}": value for name, value in figures.items() if isinstance(value, int | float)}
        tracker.log_metrics(numbers, number)
        if stage.kind == "cluster":
            tracker.log_file(_centroids_alone(Path(arguments["codebook"]), run.notes(stage)), "centroids")
    tracker.finalize("success")


def _centroids_alone(codebook: Path, notes: Path) -> Path:
    """A codebook holds the encoder too, and weights are uploaded only on request."""
    with (
        safetensors.safe_open(codebook, "np") as file,
        atomic_write(notes / f"centroids-{codebook.parent.name}.npy") as out,
    ):
        np.save(out, file.get_tensor("centroids"))
    return notes / f"centroids-{codebook.parent.name}.npy"
