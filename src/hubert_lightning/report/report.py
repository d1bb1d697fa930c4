"""`hubert report`."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.evaluation.quality import count_labels
from hubert_lightning.frames import SAMPLE_RATE
from hubert_lightning.report import page, plots
from hubert_lightning.report.columns import RESULT_COLUMNS
from hubert_lightning.report.curves import training_plots
from hubert_lightning.report.evaluations import measure_sections, probe_section
from hubert_lightning.report.lattice import lattice_plot
from hubert_lightning.report.layer_scores import layer_scores
from hubert_lightning.report.quality import quality_section
from hubert_lightning.report.spectrogram import SECONDS, Tier, spectrogram
from hubert_lightning.report.validation import Validation
from hubert_lightning.runs.lenders import require_as_read
from hubert_lightning.runs.scores import results
from hubert_lightning.runs.stages import AUTOENCODER, FINETUNE, REPORT_FILE, Run, Stage
from hubert_lightning.runs.usage import Lengths, Usage, leak_caution, trained_on_caution
from hubert_lightning.system.files import atomic_write, read_json
from hubert_lightning.training.logged import read_config, read_record
from hubert_lightning.units.kohonen import parse_lattice

MAX_UTTERANCES = 500
USAGE_COLUMNS = {
    "stage": ("Stage", ""),
    "hours": ("Hours", ",.3f"),
    "silence_share": ("Silence", ".0%"),
    "passes": ("Passes", ",.1f"),
    "hours_left_out": ("Hours left out", ",.3f"),
    "left_out": ("Left out", ""),
}
TRANSCRIPT_COLUMNS = {"id": ("Utterance", ""), "reference": ("Said", ""), "hypothesis": ("Recognised", "")}


def report(folder: Path) -> Path:
    """Write a run's results so far as one self-contained page, report.html in its folder.

    Args:
        folder: The --out folder of `hubert run`, `hubert finetune` or `hubert demo`.
    """
    run = Run.open(folder)
    rows, validation = results(run), Validation(run)
    aligned, outdated = _aligned_utterances(validation), run.outdated()
    counts = _phone_counts(validation, aligned)
    phones = validation.alignments.phones if validation.alignments else []
    sections = [
        page.section("Results", _about_results(run, rows), _result_tables(rows)),
        *measure_sections(run),
        page.section(
            "Training audio",
            "What each stage trains on. Passes are the audio in all its updates, divided by those hours.",
            [page.table(list(_usages(run, validation)), USAGE_COLUMNS)],
        ),
        page.section(
            "Kohonen lattices",
            "A cell is a neuron, coloured by the phone most often spoken when it wins. It is paler the smaller that "
            "phone's share, and white if it never won. Phones that share neurons have similar hues.",
            _lattices(rows, counts, phones),
        ),
        quality_section(rows, layer_scores(run, validation)),
        page.section(
            "An utterance",
            "The spectrogram, above any lips, phones and units. A blue box is a stretch of one unit.",
            _utterance(validation, aligned),
        ),
        *(_training(run, stage) for stage in run.stages if stage.kind == "train" and stage.name not in outdated),
        page.section(
            "Unit usage",
            "The share of the validation frames that each unit takes.",
            [page.panels({name: plots.usage_plot(labels.counts) for name, labels in validation.labels.items()})],
        ),
        page.section(
            "Units and phones",
            "A column is a unit, shaded by the phones spoken during it. Units that each stand for one phone make a "
            f"dark staircase. Counted on up to {MAX_UTTERANCES} utterances; the rows are the commonest phones, "
            f"{plots.MAX_PHONES} at most.",
            (page.wide_figure(name, plots.phone_map(joint, phones)) for name, joint in counts.items()),
        ),
    ]
    parts = [page.paragraph(f"A hubert-lightning run of the recipe {run.recipe}.")]
    parts += map(page.notice, [*_cautions(run), *validation.gaps])
    with atomic_write(run.folder / REPORT_FILE) as file:
        file.write(page.page(run.folder.name, parts + sections))
    return Path(folder, REPORT_FILE)


def _result_tables(rows: list[dict[str, Any]]) -> list[str]:
    """Units, recognisers and the rest have few columns in common, so one table would be wide and mostly empty."""
    tables: list[list[dict[str, Any]]] = [[], [], []]
    for row in rows:
        tables[0 if "clusters" in row else 1 if row.keys() & {"wer", "per", "accuracy"} else 2].append(row)
    of_models = RESULT_COLUMNS | {"features": ("Of", "")}
    return [page.table(own, of_models if number else RESULT_COLUMNS) for number, own in enumerate(tables)]


def _about_streams(run: Run) -> str:
    """Lips alone are far harder than lips with audio, so an error rate must say which it is for."""
    encoder = read_config(run.folder / FINETUNE).get("model", {}).get("encoder", {})
    if encoder.get("frontend") == "video" or encoder.get("streams") == "lips":
        return " The recogniser reads the lips alone."
    if encoder.get("frontend") != "audio-visual":
        return ""
    if encoder.get("streams") == "audio":
        return " The recogniser gets the audio alone."
    return " The recogniser is validated on audio and lips together. `hubert score --streams lips` scores lips alone."


def _about_results(run: Run, rows: list[dict[str, Any]]) -> str:
    text = "Measured on the validation audio."
    if any(stage.kind == "measure" or stage.is_probe for stage in run.stages):
        text = (
            "Measured on the validation audio, unless a part of the recipe has its own. A sweep and ABX show their "
            "best layer, and a probe its best learning rate."
        )
    if len({row["clusters"] for row in rows if "pnmi" in row}) > 1:
        text += " More units score higher for that reason alone, so compare only rows with as many units."
    if baselines := [row["commonest_phone_accuracy"] for row in rows if row.get("frame_accuracy") is not None]:
        text += (
            " For frame accuracy, each unit is read as its commonest phone in a small part of the aligned utterances, "
            f"and the rest are scored. Always guessing the commonest phone scores {baselines[0]:.1%}."
        )
    return text + _about_streams(run)


def _cautions(run: Run) -> Iterator[str]:
    if run.recipe == "demo":
        yield "This demo's speech is synthetic, from eSpeak NG. Its scores say nothing about real speech."
    if waiting := [stage.name for stage in run.stages if stage.kind != "report" and not run.is_done(stage)]:
        yield f"This run is unfinished. Stages left: {', '.join(waiting)}."
    if outdated := [name for name in run.outdated() if name != "report"]:
        yield f"The results of these stages are not shown, because their inputs have changed: {', '.join(outdated)}."
    yield from (leak_caution(stage) for stage in run.stages if stage.facts.get("leaks"))
    yield from (trained_on_caution(stage) for stage in run.stages if stage.facts.get("trained_on"))
    if not run.phones and any(run.calls("evaluate")):
        yield "This run has no phone times. To score its units, repeat `hubert run` with --phones."


def _usages(run: Run, validation: Validation) -> Iterator[dict[str, Any]]:
    for stage in (stage for stage in run.stages if stage.kind == "train"):
        with validation.optional(f"The audio of {stage.name} is not counted."):
            places = [run.locate(each) for each in stage.calls[0]["data"]["train"]]
            for place in places:
                require_as_read(run, f"{place}/corpus.json")
            if all(map(Corpus.exists, places)):
                corpora = [Corpus(each) for each in places]
                row = {"stage": stage.name} | Usage(stage, [Lengths.of_corpus(each) for each in corpora]).row
                with validation.optional(f"The silence in the audio of {stage.name} is not measured."):
                    row["silence_share"] = validation.silence_share(corpora)
                yield row


def _aligned_utterances(validation: Validation) -> np.ndarray:
    """The numbers of the first utterances with phone times. A corpus and its labels have the same order."""
    shards = next(iter(validation.labels.values()), validation.corpus)
    numbers: list[int] = []
    if shards and validation.alignments:
        with validation.optional("Phones are not shown."):
            spans = validation.alignments.spans
            numbers += islice((n for n, entry in enumerate(shards.metadata()) if entry["id"] in spans), MAX_UTTERANCES)
    return np.array(numbers, dtype=int)


def _utterance(validation: Validation, aligned: np.ndarray) -> Iterator[str]:
    if not (corpus := validation.corpus):
        return
    with validation.optional("The spectrogram is left out."):
        candidates = aligned if len(aligned) else np.arange(len(corpus))
        chosen = candidates[[corpus.num_samples[candidates].clip(max=int(SECONDS * SAMPLE_RATE)).argmax()]]
        (utterance,) = corpus.read(chosen, corpus.has_video)
        name, text = utterance.metadata["id"], utterance.metadata.get("text")
        tiers = [Tier.of_phones(validation.alignments, name)] if validation.alignments and len(aligned) else []
        tiers += [
            Tier.of_units(key, next(labels.read(chosen)).units, labels.frame_rate)
            for key, labels in validation.labels.items()
        ]
        yield page.wide_figure(
            f"{name}: {text}" if text else name, spectrogram(utterance.audio, tiers, utterance.video)
        )


def _phone_counts(validation: Validation, aligned: np.ndarray) -> dict[str, np.ndarray]:
    counts = {}
    for name, labels in validation.labels.items():
        with validation.optional(f"The map of {name} is left out."):
            if validation.alignments:
                counts[name] = count_labels(labels, aligned, validation.alignments)
    return counts


def _lattices(rows: list[dict[str, Any]], counts: dict[str, np.ndarray], phones: list[str]) -> Iterator[str]:
    for row in rows:
        if row.get("lattice") and row["units"] in counts:
            yield page.wide_figure(
                row["units"], lattice_plot(counts[row["units"]], phones, *parse_lattice(row["lattice"]))
            )


def _units_name(labels: str) -> str:
    """Labels that the run has borrowed are known by the end of their path."""
    path = Path(labels)
    return "/".join(path.parts[-4:]).removesuffix("/labels/valid") if path.is_absolute() else path.parts[1]


def _training(run: Run, stage: Stage) -> str:
    if stage.is_probe:
        return probe_section(run, stage)
    folder = (run.folder / stage.outputs[0]).parent
    targets = [_units_name(labels) for labels in stage.calls[0]["data"].get("valid_labels", [])]
    transcripts = folder / "valid-transcripts.json"
    parts = [
        page.panels(training_plots(folder, targets or ["its own"])),
        page.table(read_json(transcripts) if transcripts.exists() else [], TRANSCRIPT_COLUMNS),
    ]
    if stage.part == AUTOENCODER:
        about = (
            "The loss is the mean squared error. Until back-propagation begins, it is that of the unrolled machines."
        )
        return page.section("Autoencoder", about, parts)
    if not stage.trains_a_round:
        beam = stage.settings["model"].get("validation_beam", 1)
        search = "greedy decoding" if beam == 1 else f"a search with a beam of {beam}"
        return page.section("Fine-tuning", f"Errors and transcripts come from {search}.{_about_streams(run)}", parts)
    about = "Any dashed line is the accuracy of always guessing the commonest unit."
    if read_record(folder).get("has_fixed_evaluation"):
        about += (
            " Validation has masks of its own, those of data.evaluation, and leaves out any other term of the loss. "
            "So its curves may lie apart from training's."
        )
    return page.section(f"Pre-training: {folder.name}", about, parts)
