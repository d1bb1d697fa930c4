"""`hubert run`, `hubert finetune` and `hubert probe`."""

import logging
import secrets
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from hubert_lightning.data.dealing import packs_per_rank
from hubert_lightning.errors import UserError
from hubert_lightning.evaluation.alignments import require_phones_for_tier
from hubert_lightning.pipeline.briefing import Briefing
from hubert_lightning.pipeline.estimate import Forecast, estimate
from hubert_lightning.pipeline.evaluations import PROBE, ProbeTask
from hubert_lightning.pipeline.local import local_devices, run_locally
from hubert_lightning.pipeline.plan import Plan
from hubert_lightning.pipeline.recipe import FIT_SECTIONS, read_recipe
from hubert_lightning.pipeline.reconcile import note_redo, reconcile, repeats_redo, require_same_sources
from hubert_lightning.pipeline.redo import note_inputs, set_aside, stages_to_redo
from hubert_lightning.pipeline.sharing import Sharing
from hubert_lightning.pipeline.slurm.jobs import active_jobs, is_queued, lenders_jobs
from hubert_lightning.pipeline.slurm.site import Resources, Site, read_site, resources_for
from hubert_lightning.pipeline.slurm.submit import submit, write_scripts
from hubert_lightning.pipeline.status import status
from hubert_lightning.runs.scores import probe_rows, results
from hubert_lightning.runs.stages import Run, Stage
from hubert_lightning.settings.reading import merged
from hubert_lightning.system.files import RUN_FILE, remove_partials, sole_writer
from hubert_lightning.training.wandb_run import trial_id
from hubert_lightning.training.wandb_trial import trial_folder

log = logging.getLogger(__name__)


def run(
    recipe: str,
    train: list[str] | None = None,
    valid: str | None = None,
    out: Path | None = None,
    phones: Path | None = None,
    teacher: str | None = None,
    slurm: str | None = None,
    dry_run: bool = False,
    overrides: dict[str, Any] | None = None,
    redo: list[str] | None = None,
    phone_tier: str | None = None,
    targets: list[str] | None = None,
) -> Any:
    """Run a recipe, or continue it. Any of its settings can be overridden, as in --trainer.max_steps=1000.

    Args:
        recipe: A YAML file, or the name of one that ships, such as small or base. A wrong name lists them all.
        train: A folder of audio, a manifest or a prepared corpus, or several. It is required, unless the targets are
            another run's: then that run's audio is the default.
        valid: The same for validation.
        out: The run's folder, which is required. Under `wandb agent`, each trial gets a folder inside it.
        phones: Phone times for the validation audio, as a CTM file or a folder of TextGrids or .phn files.
        teacher: The trained model that some recipes start from, such as large and continue.
        slurm: A site, as a YAML file or a name. Submits each stage as a job. Override with --site.NAME.
        dry_run: Check everything, write any job scripts, and estimate disk and GPU-hours, but start nothing.
        overrides: Nested settings.
        redo: Move these stages or rounds, and all that depends on them, to set-aside/ in the run's folder, and make
            them again. Their settings may change.
        phone_tier: The TextGrids' tier of phones, if it is not `phones` or `MAU`.
        targets: The first round's, in place of the recipe's: another run's units as RUN/ROUND, a label folder or a
            codebook. Labels and corpora are read where they are.
    """
    if out is None:
        raise UserError("Give the run's folder as --out. See `hubert run --help`.")
    overrides, out = dict(overrides or {}), trial_folder(Path(out)).resolve()
    if slurm and trial_id():
        raise UserError(
            "A sweep would count this trial as over once its jobs were queued. "
            "Leave out --slurm, and run `wandb agent` itself as a job."
        )
    if "site" in overrides and not slurm:
        raise UserError("--site.* changes the site given as --slurm, and none is given.")
    site = read_site(slurm, overrides.pop("site", {})) if slurm else None
    settings, redo = read_recipe(recipe, overrides, targets), redo or []
    before = _stored(out)
    if redo and not before:
        raise UserError(f"{out} holds no run yet, so there is nothing to redo. Leave out --redo.")
    redone = stages_to_redo(before, redo) if before and redo else []
    done = [stage for stage in before.stages if stage not in redone and before.is_done(stage)] if before else []
    sharing = Sharing(settings, out, replace(before, stages=done) if before else None)
    for other in (before, None if valid else sharing.lender):
        if not phones and other and other.phones:
            phones, phone_tier = Path(other.phones), phone_tier or other.phone_tier
    require_phones_for_tier(phones, phone_tier)
    train, valid = train or sharing.audio("train"), valid or sharing.audio("valid")[0]
    active = active_jobs(before) if before else {}
    plan = Plan(settings, train, valid, phones, teacher, _begun(before, active, redone), phone_tier, sharing)
    to_do = [stage for stage in plan.stages if stage.name not in [each.name for each in done]]
    _require_even_shares(to_do, site)
    briefing = Briefing(plan, out)
    briefing.require_enough()
    if out.exists() and not (out / RUN_FILE).exists() and any(not path.name.startswith(".") for path in out.iterdir()):
        raise UserError(f"{out} already holds other files. Choose a new or empty folder.")

    planned = Run(
        folder=out,
        recipe=Path(recipe).stem,
        group=f"{out.name}-{secrets.token_hex(3)}",
        wandb=settings.shared["trainer"].get("wandb", {}),
        corpora={"train": [each.location for each in plan.train], "valid": [plan.valid.location]},
        phones=plan.phones,
        model=_last_model(plan.stages),
        stages=plan.stages,
        phone_tier=phone_tier,
        borrowed=sharing.borrowed(plan.stages),
    )
    for stage in to_do:
        lenders_jobs(planned, stage, can_wait=bool(site))

    with sole_writer(out):
        remove_partials(out)
        if (latest := _stored(out)) != before:  # another process has planned it in the meantime
            before, active = latest, active_jobs(latest) if latest else {}
        if before:
            planned = replace(planned, group=before.group)
        if before and redone and repeats_redo(before, _begun(before, active, []), planned, plan.inputs, redo):
            log.info("This redo is under way, and is continued.")
            redone = []
        disturbed = [stage for stage in redone if stage.kind != "report" and is_queued(planned, stage, active)]
        if active and (disturbed or not site):
            raise UserError(f"{out} has jobs on SLURM. Wait for them, or stop them with `hubert cancel`.")
        stale = reconcile(before, _begun(before, active, redone), planned) if before else []
        require_same_sources(out, plan.inputs, redone)
        for usage in briefing.usages:
            log.info("%s", usage)
        for caution in briefing.cautions:
            log.warning("%s", caution)
        if before and not dry_run:
            note_inputs(before)
            set_aside(before, redone, with_notes=True)
        if not (before and dry_run):
            for output in stale:
                (out / output).unlink(missing_ok=True)
            planned.save()
            note_redo(planned, redo)
        if dry_run:
            return _forecast(plan, planned, site, briefing, redone)
        if outdated := [name for name in planned.outdated() if name != "report"]:
            log.warning("These are set aside and made again if their inputs come out changed: %s", ", ".join(outdated))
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
    redo: list[str] | None = None,
) -> Any:
    """Fine-tune a model for recognition. Any setting can be overridden, as in --model.learning_rate=1e-4.

    Args:
        model: A checkpoint, a run folder, a Hugging Face name or folder, or a fairseq or torchaudio file.
        train: Transcribed audio, as a folder, a manifest or a prepared corpus, or several.
        valid: The same for validation.
        out: The run's folder.
        preset: A YAML file, or the name of one that ships, such as 10h, or quick for a CPU. A wrong name lists them
            all. `auto` goes by the hours of audio and the kind and size of the model, and so does `auto-decoder`,
            which trains an attention decoder in place of a CTC head.
        slurm: A site, as a YAML file or a name.
        dry_run: Check everything and estimate the cost, but start nothing.
        overrides: Nested settings.
        redo: Move these stages, and all that depends on them, to set-aside/ in the run's folder, and make them again.
    """
    overrides = merged({"finetune": {"preset": preset}}, overrides or {})
    if given := {"train", "valid"} & set(overrides["finetune"]):
        raise UserError(f"Give the audio as --{min(given)}, and leave out --finetune.{min(given)}.")
    return run("finetune", train, valid, out, None, model, slurm, dry_run, overrides, redo)


def probe(
    model: str,
    task: ProbeTask,
    train: list[str],
    valid: str,
    out: Path | None = None,
    preset: str = "superb",
    lexicon: Path | None = None,
    slurm: str | None = None,
    dry_run: bool = False,
    overrides: dict[str, Any] | None = None,
    redo: list[str] | None = None,
) -> Any:
    """Train SUPERB's probe on a frozen model, at several rates. Override as in --model.learning_rates=[1e-2,1e-3].

    Args:
        model: A checkpoint, a run folder, a Hugging Face name or folder, or a fairseq or torchaudio file.
        task: phones, asr or speaker.
        train: A folder, a manifest or a prepared corpus, or several, with transcripts or with speakers.
        valid: The same for validation, which chooses each rate's best weights. Speakers must be those of --train.
        out: The run's folder. By default runs/probe-TASK-MODEL.
        preset: superb, quick for a CPU, or a YAML file.
        lexicon: For phones, a file of words and their phones. Without it, the transcripts must be phones.
        slurm: A site, as a YAML file or a name.
        dry_run: Check everything and estimate the cost, but start nothing.
        overrides: Nested settings.
        redo: Move these stages, and all that depends on them, to set-aside/ in the run's folder, and make them again.
    """
    own = {"task": task, "preset": preset, "lexicon": lexicon and str(lexicon)}
    if foreign := set((overrides or {}).get(PROBE) or ()) - set(FIT_SECTIONS):
        raise UserError(f"--probe.{min(foreign)} is for a recipe. See `hubert probe --help`.")
    out = trial_folder(Path(out or Path("runs", f"probe-{task}-{Path(model).resolve().name}")))
    answer = run(PROBE, train, valid, out, None, model, slurm, dry_run, merged({PROBE: own}, overrides or {}), redo)
    if slurm or dry_run:
        return answer
    finished = Run.open(out)
    rows = probe_rows(finished, finished.stage(f"{PROBE}.train"))
    return [{name: value for name, value in row.items() if name != "layer_weights"} for row in rows]


def _last_model(stages: list[Stage]) -> str | None:
    """A probe's checkpoint holds the encoder as it found it, so it stands for the run only if nothing else does."""
    trained = [stage for stage in stages if stage.kind == "train"]
    trained = [stage for stage in trained if not stage.is_probe] or trained
    return trained[-1].outputs[0] if trained else None


def _stored(folder: Path) -> Run | None:
    return Run.open(folder) if (folder / RUN_FILE).exists() else None


def _begun(run: Run | None, active: dict[str, str], redone: list[Stage]) -> list[Stage]:
    """The stages that have begun or are queued, and are to be kept."""
    if not run:
        return []
    kept = [stage for stage in run.stages if stage not in redone]
    return [stage for stage in kept if run.has_begun(stage) or is_queued(run, stage, active)]


def _forecast(plan: Plan, planned: Run, site: Site | None, briefing: Briefing, redone: list[Stage]) -> Forecast:
    tflops = site["train"].sustained_tflops if site else Resources.sustained_tflops
    extras = {
        "training": {usage.stage.name: usage.row for usage in briefing.usages},
        "cautions": briefing.cautions,
        "would_set_aside": [stage.name for stage in redone],
        "scripts": {job.name: str(job.path) for job in write_scripts(planned, site)} if site else {},
    }
    return Forecast(estimate(plan, tflops) | {name: value for name, value in extras.items() if value})


def _require_even_shares(stages: list[Stage], site: Site | None) -> None:
    for stage in (stage for stage in stages if stage.kind == "train"):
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
