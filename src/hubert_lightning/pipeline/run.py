"""`hubert run` and `hubert finetune`."""

import secrets
from pathlib import Path
from typing import Any

import torch

from hubert_lightning.changes import require_same_settings
from hubert_lightning.data.dealing import packs_per_rank
from hubert_lightning.errors import UserError
from hubert_lightning.files import RUN_FILE, remove_partials, sole_writer
from hubert_lightning.pipeline.estimate import estimate
from hubert_lightning.pipeline.jobs import active_jobs, job_names
from hubert_lightning.pipeline.local import local_devices, run_locally
from hubert_lightning.pipeline.plan import Plan
from hubert_lightning.pipeline.recipe import FIT_SECTIONS, read_recipe
from hubert_lightning.pipeline.scores import results
from hubert_lightning.pipeline.site import Resources, Site, read_site, resources_for
from hubert_lightning.pipeline.stages import Run
from hubert_lightning.pipeline.status import status
from hubert_lightning.pipeline.submit import submit, write_scripts


def run(
    recipe: str,
    train: list[str],
    valid: str,
    out: Path,
    phones: Path | None = None,
    teacher: str | None = None,
    slurm: str | None = None,
    dry_run: bool = False,
    overrides: dict[str, Any] | None = None,
) -> Any:
    """Run a recipe, or continue it. Any of its settings can be overridden, as in --trainer.max_steps=1000.

    Args:
        recipe: A YAML file, or the name of one that ships, such as small or base. A wrong name lists them all.
        train: A folder of audio, a manifest or a prepared corpus, or several.
        valid: The same for validation.
        out: The run's folder.
        phones: Phone times for the validation audio, as a CTM file or a folder of TextGrids.
        teacher: The trained model that some recipes start from, such as large and continue.
        slurm: A site, as a YAML file or a name. Submits the stages as a chain of jobs. Override with --site.NAME.
        dry_run: Check everything, write any job scripts, and estimate disk and GPU-hours, but start nothing.
        overrides: Nested settings.
    """
    overrides, out = dict(overrides or {}), Path(out).resolve()
    if "site" in overrides and not slurm:
        raise UserError("--site.* changes the site given as --slurm, and none is given.")
    site = read_site(slurm, overrides.pop("site", {})) if slurm else None
    settings = read_recipe(recipe, overrides)
    if not phones and (out / RUN_FILE).exists() and (known := Run.open(out).phones):
        phones = Path(known)
    plan = Plan(settings, train, valid, phones, teacher)
    _require_even_shares(plan, site)
    if out.exists() and not (out / RUN_FILE).exists() and any(not path.name.startswith(".") for path in out.iterdir()):
        raise UserError(f"{out} already holds other files. Choose a new or empty folder.")

    with sole_writer(out):
        remove_partials(out)
        before = Run.open(out) if (out / RUN_FILE).exists() else None
        active = active_jobs(before) if before else {}
        if active and not site:
            raise UserError(f"{out} has jobs on SLURM. Wait for them, or stop them with `hubert cancel`.")
        planned = Run(
            folder=out,
            recipe=Path(recipe).stem,
            group=before.group if before else f"{out.name}-{secrets.token_hex(3)}",
            wandb=settings.shared["trainer"].get("wandb", {}),
            corpora={"train": [each.location for each in plan.train], "valid": [plan.valid.location]},
            phones=plan.phones,
            model=next((stage.outputs[0] for stage in reversed(plan.stages) if stage.kind == "train"), None),
            stages=plan.stages,
        )
        stale = _reconcile(before, planned, active) if before else []
        if not (before and dry_run):
            for output in stale:
                (out / output).unlink(missing_ok=True)
            planned.save()
        if dry_run:
            scripts = {job.name: str(job.path) for job in write_scripts(planned, site)} if site else {}
            tflops = site["train"].sustained_tflops if site else Resources.sustained_tflops
            return estimate(plan, tflops) | ({"scripts": scripts} if scripts else {})
        if site:
            submit(planned, site)
            return status(out)
        run_locally(planned)
    return results(planned)


def finetune(
    model: str,
    train: list[str],
    valid: str,
    out: Path,
    preset: str = "auto",
    slurm: str | None = None,
    dry_run: bool = False,
    overrides: dict[str, Any] | None = None,
) -> Any:
    """Fine-tune a model for recognition. Any setting can be overridden, as in --model.learning_rate=1e-4.

    Args:
        model: A checkpoint, a run folder, a Hugging Face name or folder, or a fairseq or torchaudio file.
        train: Transcribed audio, as a folder, a manifest or a prepared corpus, or several.
        valid: The same for validation.
        out: The run's folder.
        preset: A YAML file, or the name of one that ships, such as 10h, or quick for a CPU. A wrong name lists them
            all. `auto` goes by the hours of audio and the kind and size of the model.
        slurm: A site, as a YAML file or a name.
        dry_run: Check everything and estimate the cost, but start nothing.
        overrides: Nested settings.
    """
    overrides = overrides or {}
    own = {"preset": preset} | {section: overrides[section] for section in FIT_SECTIONS if section in overrides}
    return run("finetune", train, valid, out, None, model, slurm, dry_run, overrides | {"finetune": own})


def _require_even_shares(plan: Plan, site: Site | None) -> None:
    for stage in (stage for stage in plan.stages if stage.kind == "train"):
        resources = resources_for(stage, site) if site else None
        devices = resources.nodes * resources.tasks_per_node if resources else local_devices(stage)
        if (
            not site
            and 0 < torch.cuda.device_count() < devices
            and stage.calls[0]["trainer"].get("accelerator") != "cpu"
        ):
            raise UserError(f"trainer.devices is {devices}, and this machine has {torch.cuda.device_count()} GPUs.")
        try:
            packs_per_rank(stage.packs_per_update, devices, stage.settings["data"]["pack_seconds"])
        except UserError as error:
            raise UserError(f"{stage.name}: {error}") from None


def _reconcile(before: Run, planned: Run, active: dict[str, str]) -> list[str]:
    """Refuse a change to a stage that has begun. Returns the scores that new phone times make stale."""
    wanted, stale = {stage.name: stage for stage in planned.stages}, []
    for stage in before.stages:
        queued = any(name in active for name in job_names(before, stage))
        if not (before.has_begun(stage) or queued):
            continue
        if stage.name not in wanted:
            if stage.kind != "prepare":
                raise UserError(f"{before.folder} has a stage {stage.name}, and this recipe has not. Use a new --out.")
        elif stage.kind == "evaluate" and stage.settings != wanted[stage.name].settings:
            stale += stage.outputs
        else:
            require_same_settings(f"{stage.name} of {before.folder}", stage.settings, wanted[stage.name].settings)
    return stale
