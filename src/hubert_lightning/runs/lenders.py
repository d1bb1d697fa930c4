"""What a run borrows: labels and corpora that it reads where another run keeps them, and never writes to."""

from pathlib import Path

from hubert_lightning.errors import UserError
from hubert_lightning.runs.artifacts import fingerprint_of
from hubert_lightning.runs.stages import Run, Stage
from hubert_lightning.system.files import RUN_FILE


def run_holding(path: Path) -> Run | None:
    """The run that this absolute path lies in, or is."""
    return next((Run.open(folder) for folder in (path, *path.parents) if (folder / RUN_FILE).is_file()), None)


def maker_elsewhere(path: str) -> tuple[Run, Stage] | None:
    """The run and the stage that make a borrowed file."""
    run = run_holding(Path(path))
    stage = run.maker(str(Path(path).relative_to(run.folder))) if run else None
    return (run, stage) if run and stage else None


def missing_borrowed(run: Run, stage: Stage) -> list[str]:
    """Those of its inputs that have gone, or that another run has yet to make."""
    return [path for path in stage.inputs if path in run.borrowed and not Path(path).exists()]


def require_borrowed(run: Run, stage: Stage) -> None:
    """A job may start days after it was planned. This run can make none of these again, so a change is refused."""
    if not any(path in run.borrowed for path in stage.inputs):
        return
    begun_with = dict(zip(stage.inputs, run.made_from(stage), strict=False)) if run.has_begun(stage) else {}
    for path, now in zip(stage.inputs, run.present_inputs(stage), strict=True):
        if path in run.borrowed and now is None:
            raise UserError(gone_message(stage, path))
        if path in run.borrowed and now != (run.borrowed[path] or begun_with.get(path, now)):
            raise UserError(
                f"{Path(path).parent} has changed since {stage.name} was planned. Repeat `hubert run`, with the "
                "targets at the place where the earlier ones are now, or as before to take the new ones."
            )


def require_as_read(run: Run, header: str) -> None:
    """For showing a corpus or labels beside a stage's results, long after another run may have made them again."""
    for stage in run.stages if header in run.borrowed else ():
        if header in stage.inputs and run.inputs_file(stage).exists():
            then = dict(zip(stage.inputs, run.made_from(stage), strict=False)).get(header)
            if fingerprint_of(Path(), header) not in (None, then):
                raise UserError(f"{Path(header).parent} has been made again since {stage.name} read it.")


def gone_message(stage: Stage, path: str) -> str:
    return (
        f"{stage.name} needs {Path(path).parent}, which has gone. "
        "Restore it, or repeat `hubert run` with the targets at their new place."
    )
