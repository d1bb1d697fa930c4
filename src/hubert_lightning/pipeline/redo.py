"""Noting what a stage is made from, and setting aside work that is to be made again."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from itertools import count, zip_longest
from pathlib import Path

from hubert_lightning.errors import UserError
from hubert_lightning.runs.stages import Run, Stage
from hubert_lightning.system.files import read_json, sole_writer, write_json

log = logging.getLogger(__name__)

ASIDE_FOLDER = "set-aside"


def begin(run: Run, stage: Stage) -> None:
    """Call this before a stage runs. What it has made from other inputs is set aside, with all that followed."""
    if stage.kind == "measure" and not run.has_begun(stage) and (run.folder / stage.name).exists():
        set_aside(run, [stage])  # an attempt that was cut short has left files, which its command would not overwrite
    present, path = run.present_inputs(stage), run.inputs_file(stage)
    if not present or (path.exists() and read_json(path) == present):
        return
    with sole_writer(path.parent, patience_seconds=600):  # every rank, and every task of an array, comes by here
        if changed := run.changed_input(stage):
            log.warning("%s was made from another %s, so it is made again.", stage.name, changed)
            set_aside(run, run.with_dependents([stage]))
        elif path.exists():  # an input that has gone for now is still what it was
            present = [now or then for now, then in zip_longest(present, read_json(path))][: len(present)]
        write_json(path, present)


def note_inputs(run: Run) -> None:
    """For stages that were begun by a release that did not note them."""
    for stage in run.stages:
        if stage.inputs and run.has_begun(stage) and not run.inputs_file(stage).exists():
            write_json(run.inputs_file(stage), run.made_from(stage))


def stages_to_redo(run: Run, names: list[str]) -> list[Stage]:
    """Those named, or of the rounds named, and all that depend on them."""
    chosen = []
    for name in names:
        found = [stage for stage in run.stages if name in (stage.name, f"{stage.name}.{stage.kind}")] or [
            stage for stage in run.stages if stage.name.startswith(f"{name}.") and stage.kind != "prepare"
        ]
        if not found:
            known = ", ".join(stage.name for stage in run.stages)
            raise UserError(f"--redo: {run.folder} has no stage or round {name}. Its stages are: {known}.")
        chosen += found
    return run.with_dependents(chosen)


def set_aside(run: Run, stages: list[Stage], with_notes: bool = False) -> None:
    """Move the stages' files to a new folder with the run's layout. The last go first, in case this is interrupted."""
    paths = [path for stage in reversed(stages) for path in _files(run, stage, with_notes) if path.exists()]
    if not paths:
        return
    aside = _new_folder(run.folder / ASIDE_FOLDER)
    for path in paths:
        target = aside / path.relative_to(run.folder)
        target.parent.mkdir(parents=True, exist_ok=True)
        path.rename(target)
    log.info("Set aside in %s: %s", aside, ", ".join(stage.name for stage in stages))


def _new_folder(parent: Path) -> Path:
    """Two stages that run at once never get the same one."""
    numbers = count(1)
    while True:
        with suppress(FileExistsError):
            (folder := parent / str(next(numbers))).mkdir(parents=True)
            return folder


def _files(run: Run, stage: Stage, with_notes: bool) -> Iterator[Path]:
    for output in stage.outputs:
        path = run.folder / output
        if stage.kind in ("prepare", "label", "measure"):
            yield path.parent
            continue
        if stage.kind == "train":  # a round's folder holds its units too
            yield from (each for each in path.parent.glob("*") if each != path and not each.match("units*"))
        if stage.kind == "cluster":
            yield path.with_name("layers.json")
        yield path
    yield run.inputs_file(stage)
    if with_notes:
        yield run.notes(stage)
