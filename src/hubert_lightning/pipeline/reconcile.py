"""Comparing a new plan with the work that a run's folder holds."""

from pathlib import Path

from hubert_lightning.errors import UserError
from hubert_lightning.pipeline.inputs import Input
from hubert_lightning.pipeline.redo import stages_to_redo
from hubert_lightning.prepare.prepare import require_same_source
from hubert_lightning.runs.stages import ERROR_FILE, FINETUNE, Run, Stage
from hubert_lightning.settings.resume_guard import require_same_settings
from hubert_lightning.system.files import read_json, write_json

REDO_FILE = "stages/redo.json"


def reconcile(before: Run, begun: list[Stage], planned: Run) -> list[str]:
    """Refuse a change to a stage that has begun. Returns the scores that new phone times make stale."""
    wanted, stale = {stage.name: stage for stage in planned.stages}, []
    for stage in (stage for stage in begun if stage.kind != "measure"):  # those are made again when anything changes
        place, remedy = f"{stage.name} of {before.folder}", f"add --redo {stage.name} to set it aside"
        if stage.name not in wanted:
            if stage.kind != "prepare":
                raise UserError(f"This recipe has no stage {place}. Use a new --out, or {remedy}.")
        elif stage.kind == "evaluate" and stage.settings != wanted[stage.name].settings:
            stale += stage.outputs
        else:
            try:
                require_same_settings(place, stage.settings, wanted[stage.name].settings)
                require_same_settings(place, _beside_settings(stage), _beside_settings(wanted[stage.name]))
            except UserError as error:
                raise UserError(f"{error} Or {remedy}.") from None
            changed = planned.changed_input(wanted[stage.name], before.made_from(stage))
            if changed and changed in planned.borrowed and changed.endswith("/labels.json"):
                raise UserError(
                    f"{place} began with other labels than {Path(changed).parent} holds now. Give the targets that "
                    f"it had, which are under set-aside/ if their run has made them again, or {remedy}."
                )
            if _drops_shared_labels(stage, wanted[stage.name]):
                targets = " ".join(name for names in stage.facts["shared"] for name in names)
                raise UserError(f"{place} began with the targets {targets}. Give them again, or {remedy}.")
            if changed and not planned.maker(changed):
                corpus = changed.removesuffix("/corpus.json")
                raise UserError(f"{place} was made from other audio than {corpus}. Give what it had, or {remedy}.")
    return stale


def _drops_shared_labels(stage: Stage, wanted: Stage) -> bool:
    """Most likely by a slip. If they have gone, the run may make its own, and goes on if they come out the same."""
    names = [name for names in stage.facts.get("shared", []) for name in names]
    return "shared" not in wanted.facts and any(Path(name).exists() for name in names)


def _beside_settings(stage: Stage) -> dict[str, object]:
    """What decides a result and stands in the stage's call alone. Other stages' settings have the sampling."""
    if stage.name == FINETUNE or stage.is_probe:
        return {"task": stage.task, "sampling": stage.calls[0]["data"].get("sampling")}
    return {"task": stage.task}


def require_same_sources(folder: Path, inputs: list[Input], redone: list[Stage]) -> None:
    """Of the corpora that the run has begun to prepare. A corpus that is given must not be among those set aside."""
    going = {folder / Path(output).parent for stage in redone if stage.kind == "prepare" for output in stage.outputs}
    for each in inputs:
        if each.preparation is None and Path(each.location) in going:
            raise UserError(f"--redo would set {each.location} aside. Give its source, or redo a later stage.")
        if each.preparation and each.is_prepared_here and folder / each.location not in going:
            require_same_source(each.catalog, folder / each.location, each.preparation.get("leave_out", []))


def repeats_redo(before: Run, begun: list[Stage], planned: Run, inputs: list[Input], names: list[str]) -> bool:
    """Whether this is the command of a redo that is under way, which is then continued and not begun again."""
    path, left = before.folder / REDO_FILE, [stage for stage in before.stages if not before.is_done(stage)]
    if not (left and path.exists() and read_json(path) == names):
        return False
    redone = stages_to_redo(before, names)
    if any("--redo" in before.note(stage, ERROR_FILE) for stage in left if stage in redone):
        return False  # it has failed in a way that asks for another
    try:
        reconcile(before, begun, planned)
        require_same_sources(before.folder, inputs, [])
    except UserError:  # the settings or the audio have changed again
        return False
    return True


def note_redo(planned: Run, names: list[str]) -> None:
    if names:
        write_json(planned.folder / REDO_FILE, names)
    else:
        (planned.folder / REDO_FILE).unlink(missing_ok=True)
