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

Score = tuple[str, dict[str, Any]]  # what was measured, and a row with its figures


def training_section(lineage: list[Training]) -> list[str]:
    if not lineage:
        return section("Training", ["The model's file did not record how the encoder was trained, or on what."])
    parts = []
    if recipes := dict.fromkeys(quoted(each.run.recipe) for each in lineage if each.run):
        parts.append(f"It was trained by the recipe {', and then '.join(recipes)}. The last stage gave this model.")
    parts.append(table([_training_row(each) for each in lineage]))
    if not all(each.hours for each in lineage):
        parts.append("Where no corpus is shown, its hours and languages were not known at the export.")
    elif not any(language for each in lineage for language in each.hours or ()):
        parts.append("The corpora do not name their languages.")
    return section("Training", parts)


def _training_row(training: Training) -> dict[str, str | None]:
    task, model = training.description["task"], training.settings["model"]
    optimizer, batch_seconds = model.get("optimizer"), training.description["batches"].get("batch_seconds")
    return {
        "Stage": training.name and quoted(training.name),
        "Objective": OBJECTIVES.get(task) or quoted(task),
        "Starts from": _start(training),
        "Targets": "; ".join(_targets(training)),
        "Corpus": duration(3600 * sum(training.hours.values())) if training.hours else None,
        "Languages": _languages(training.hours or {}),
        "Updates": f"{training.updates:,} of {batch_seconds:g} s" if batch_seconds else f"{training.updates:,}",
        "Optimiser": optimizer and quoted(name_of(optimizer)),
    }


def _start(training: Training) -> str | None:
    if name := training.base_model or (training.start and training.start.name):
        return quoted(name)
    if "init_from" not in training.settings["model"]:
        return None
    return "Another model" if training.settings["model"]["init_from"] else "Random weights"


def _languages(hours: dict[str, float]) -> str | None:
    if not any(hours):
        return None
    ranked = sorted(hours.items(), key=lambda pair: -pair[1])
    return ", ".join(f"{quoted(name) if name else 'unknown'} ({duration(3600 * each)})" for name, each in ranked)


def _targets(training: Training) -> Iterator[str]:
    """Each set of units that it learned to predict, with their features if the run has their codebook."""
    known = {}
    if run := training.run:
        for call in run.calls("cluster"):
            if (path := run.folder / call["codebook"]).is_file():
                header, maker = read_header(path), run.maker(call["features"])
                model = quoted(maker.part) if maker else "another model"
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
    for training in lineage:
        model = quoted(training.name) if training.name else "The first stage"
        if training is lineage[-1]:
            model = "This model"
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
    run, model = training.run, training.stage.outputs[0]
    rows = {row["units"]: row for row in results(run)}
    subjects = {model: ""}
    for codebook in training.codebooks:
        header = read_header(run.folder / codebook)
        units = f"{header['fit']['clusters']} units of {features_name(header['settings']['features'], None)}"
        subjects[codebook] = f" of {units}"
        yield units, rows.get(str(Path(codebook).parent).removesuffix("/units"), {})
    for stage, stored in measured(run):
        if (subject := subjects.get(stage.calls[0]["arguments"]["model"])) is not None:
            yield _measurement(stage, stored, subject), stored["row"]
    for stage in _probes(run, model):
        yield f"The probe {quoted(stage.part)}, at its best learning rate", rows.get(stage.part, {})


def _probes(run: Run, model: str) -> list[Stage]:
    probes = [stage for stage in run.stages if stage.is_probe and run.is_done(stage)]
    return [stage for stage in probes if stage.calls[0]["model"].get("init_from") == model]


def _last_validation(training: Training) -> Iterator[Score]:
    rows = read_metrics(training.file.parent) if training.file.name == MODEL_FILE else []
    rows = [row for row in rows if "valid/utterances" in row and row["trainer/global_step"] == training.updates]
    if not rows:
        return
    what = f"The last validation, on {rows[-1]['valid/utterances']:,.0f} utterances"
    if any(training.settings["data"].get(kind, {}).get("in_evaluation") for kind in ("noise", "overlap")):
        what += " with added noise"
    if training.recognises:
        what += ", with no language model"
    yield what, {name: rows[-1].get(f"valid/{name}") for name in VALIDATION_FIGURES}


def _measurement(stage: Stage, stored: dict[str, Any], subject: str) -> str:
    call = stage.calls[0]
    facts = [f"{quoted(stage.name)}{subject}"]
    if not any(path.endswith("/corpus.json") for path in call["reads"]):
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
    for run in filter(None, (each.run for each in lineage)):
        if run.recipe == "demo":
            yield "The speech was synthetic, so these scores say nothing about real speech."
        if any(stage.facts.get("leaks") or stage.facts.get("trained_on") for stage in run.stages):
            yield "Some of the audio that the run scored was also trained on, so these scores may be too good."
