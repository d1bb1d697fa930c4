"""The card's sections on training and scores. A run's rows hold paths, so only their numbers are taken."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hubert_lightning.checkpoint.format import MODEL_FILE
from hubert_lightning.publish.history import Training
from hubert_lightning.publish.markdown import quoted, section, table
from hubert_lightning.report.columns import RESULT_COLUMNS
from hubert_lightning.runs.scores import measured, results
from hubert_lightning.runs.stages import Run, Stage
from hubert_lightning.runs.usage import duration
from hubert_lightning.settings.classes import name_of
from hubert_lightning.training.logged import read_metrics
from hubert_lightning.units.codebook import read_header

OBJECTIVES = {
    "pretrain": "Masked prediction",
    "online": "Online clustering",
    "ctc": "CTC",
    "decoder": "Attention decoder",
    "autoencoder": "Autoencoding",
}
OF_RECOGNISERS = ("wer", "cer", "per", "accuracy")
OF_UNITS = ("pnmi", "frame_accuracy", "phone_purity", "cluster_purity")
OF_LAYERS = ("abx_within", "abx_across", "abx_any", "layer_pnmi", "symbol_nmi", "effective_rank")
FIGURES = {name: RESULT_COLUMNS[name] for name in (*OF_RECOGNISERS, *OF_UNITS, *OF_LAYERS)}
FIGURES |= {"used_units": ("Units in use", "d"), "masked_accuracy": ("Masked accuracy", ".1%")}
VALIDATION_FIGURES = ("wer", "cer", "masked_accuracy")

Names = dict[Path, str]  # what the card calls each stage, by the file of its model
Score = tuple[str, dict[str, Any]]  # what was measured, and a row with its figures


def training_section(lineage: list[Training]) -> list[str]:
    if not lineage:
        return section("Training", ["The model's file did not record how the encoder was trained, or on what."])
    parts, names = [], _names(lineage)
    if recipes := dict.fromkeys(quoted(each.run.recipe) for each in lineage if each.run):
        parts.append(f"It was trained by the recipe {', and then '.join(recipes)}. The last stage gave this model.")
    parts.append(table([_training_row(each, names) for each in lineage]))
    if not all(each.hours for each in lineage):
        parts.append("Where no corpus is shown, its hours and languages were not known at the export.")
    elif not any(language for each in lineage for language in each.hours or ()):
        parts.append("The corpora do not name their languages.")
    return section("Training", parts)


def _names(lineage: list[Training]) -> Names:
    """The runs are numbered if two of them have a stage of the same name."""
    stages = [(each.file, each.run.folder, each.stage.part) for each in lineage if each.run and each.stage]
    runs = list(dict.fromkeys(run for _, run, _ in stages))
    is_clear = len({name for *_, name in stages}) == len(stages)
    return {file: quoted(name) + ("" if is_clear else f" (run {runs.index(run) + 1})") for file, run, name in stages}


def _training_row(training: Training, names: Names) -> dict[str, str | None]:
    task, model = training.description["task"], training.settings["model"]
    optimizer, batch_seconds = model.get("optimizer"), training.description["batches"].get("batch_seconds")
    return {
        "Stage": names.get(training.file),
        "Objective": OBJECTIVES.get(task) or quoted(task),
        "Starts from": _start(training, names),
        "Targets": "; ".join(_targets(training, names)),
        "Corpus": duration(3600 * sum(training.hours.values())) if training.hours else None,
        "Languages": _languages(training.hours or {}),
        "Updates": f"{training.updates:,} of {batch_seconds:g} s" if batch_seconds else f"{training.updates:,}",
        "Optimiser": optimizer and quoted(name_of(optimizer)),
    }


def _start(training: Training, names: Names) -> str | None:
    if training.base_model:
        return quoted(training.base_model)
    if training.start and training.start.file in names:
        return names[training.start.file]
    if "init_from" not in training.settings["model"]:
        return None
    return "Another model" if training.settings["model"]["init_from"] else "Random weights"


def _languages(hours: dict[str, float]) -> str | None:
    if not any(hours):
        return None
    ranked = sorted(hours.items(), key=lambda pair: -pair[1])
    return ", ".join(f"{quoted(name) if name else 'unknown'} ({duration(3600 * each)})" for name, each in ranked)


def _targets(training: Training, names: Names) -> Iterator[str]:
    """Each set of units that it learned to predict, with their features if their codebook is found."""
    known = {}
    for run, stage in training.sources:
        if stage.kind == "cluster":  # a copy of a codebook comes before its original, which knows the model
            (call,) = stage.calls
            header = read_header(run.folder / call["codebook"])
            model = names.get(run.folder / (call["features"] or ""), "another model")
            known[header["fingerprint"]] = f" of {features_name(header['settings']['features'], model)}"
    for target in training.description.get("targets", ()):
        yield f"{target['units']} units{known.get(target['codebook'], '')}"


def features_name(settings: dict[str, Any], model: str | None) -> str:
    """Of a codebook's features. `model` is what to call any model that computes them."""
    whose = f" of {model}" if model else ""
    if "layer" in settings:
        block = "the feed-forward block in " if settings["kind"] == "feed-forward" else ""
        return f"{block}layer {settings['layer']}{whose}"
    return f"the bottleneck{whose}" if settings["kind"] == "bottleneck" else f"{quoted(settings['kind'])} features"


def scores_section(lineage: list[Training]) -> list[str]:
    rows: list[dict[str, str | None]] = []
    names = _names(lineage)
    for training in lineage:
        model = "This model" if training is lineage[-1] else names.get(training.file, "The first stage")
        for what, row in _scores(training):
            figures = [
                f"{title} {row[key]:{form}}" for key, (title, form) in FIGURES.items() if row.get(key) is not None
            ]
            if figures:
                rows.append({"Model": model, "Measured": what, "Scores": ", ".join(figures)})
    if not rows:
        return section("Scores", ["No scores were known at the export."])
    about = (
        "These are on the training's own validation audio unless a row says otherwise, and not on a public test set."
    )
    return section("Scores", [about, table(rows), *dict.fromkeys(_cautions(lineage))])


def _scores(training: Training) -> Iterator[Score]:
    yield from _last_validation(training)
    if not (training.run and training.stage):
        return
    run, model, valid = training.run, training.stage.outputs[0], training.stage.calls[0]["data"]["valid"]
    rows = {row["units"]: row for row in results(run)}
    subjects = {model: ""}
    for codebook in training.codebooks:
        header = read_header(run.folder / codebook)
        units = f"{header['fit']['clusters']} units of {features_name(header['settings']['features'], None)}"
        subjects[codebook] = f" of {units}"
        yield units, rows.get(str(Path(codebook).parent).removesuffix("/units"), {})
    for stage, stored in measured(run):
        if (subject := subjects.get(stage.calls[0]["arguments"]["model"])) is not None:
            yield _measurement(stage, stored, subject, valid), stored["row"]
    for stage in _probes(run, model):
        where = "" if stage.calls[0]["data"]["valid"] == valid else ", on other audio"
        yield f"The probe {quoted(stage.part)}{where}, at its best learning rate", rows.get(stage.part, {})


def _probes(run: Run, model: str) -> list[Stage]:
    probes = [stage for stage in run.stages if stage.is_probe and run.is_done(stage)]
    return [stage for stage in probes if stage.calls[0]["model"].get("init_from") == model]


def _last_validation(training: Training) -> Iterator[Score]:
    rows = read_metrics(training.file.parent) if training.file.name == MODEL_FILE else []
    rows = [row for row in rows if "valid/loss" in row and row["trainer/global_step"] == training.updates]
    if not rows:
        return
    facts = ["The last validation"]
    if utterances := rows[-1].get("valid/utterances"):
        facts.append(f"on {utterances:,.0f} utterances")
    if any(training.settings["data"].get(kind, {}).get("in_evaluation") for kind in ("noise", "overlap")):
        facts.append("with added noise")
    if beam := training.settings["model"].get("validation_beam"):  # `hubert transcribe` may use a wider one
        facts.append(f"with a beam of {beam}")
    if training.recognises:
        facts.append("with no language model")
    yield ", ".join(facts), {name: rows[-1].get(f"valid/{name}") for name in VALIDATION_FIGURES}


def _measurement(stage: Stage, stored: dict[str, Any], subject: str, valid: str) -> str:
    call = stage.calls[0]
    facts = [f"{quoted(stage.name)}{subject}"]
    if f"{valid.rstrip('/')}/corpus.json" not in call["reads"]:
        facts.append("on other audio")
    if stored["row"].get("layer") and not subject:
        facts.append(f"at layer {stored['row']['layer']}")
    if streams := call["arguments"].get("streams"):
        facts.append(f"from {'audio and lips' if streams == 'both' else f'the {streams} alone'}")
    if call["command"] == "score":
        facts.append("with a language model" if "lm_weight" in stored["result"] else "with no language model")
        if stored["result"].get("also_tuned_on"):
            facts.append("which was tuned on some of the same utterances")
    return ", ".join(facts)


def _cautions(lineage: list[Training]) -> Iterator[str]:
    runs = [each.run for each in lineage if each.run]
    prepared_by = [run for each in lineage for run, stage in each.sources if stage.kind == "prepare"]
    if any(run.recipe == "demo" for run in (*runs, *prepared_by)):
        yield "The speech was synthetic, so these scores say nothing about real speech."
    for run in runs:
        if any(stage.facts.get("leaks") or stage.facts.get("trained_on") for stage in run.stages):
            yield "Some of the audio that the run scored was also trained on, so these scores may be too good."
