"""The report's sections for `score`, `align`, `sweep`, `abx` and probes."""

from collections.abc import Callable, Iterator
from itertools import cycle
from typing import Any

from hubert_lightning.report import page, plots
from hubert_lightning.report.columns import interval
from hubert_lightning.report.curves import read_curves
from hubert_lightning.report.quality import EXPLANATIONS, LAYER_SCORES
from hubert_lightning.runs.scores import measured, probe_rows
from hubert_lightning.runs.stages import ERRORS_FILE, Run, Stage
from hubert_lightning.training.logged import name_at

Rows = list[dict[str, Any]]
Section = tuple[str, str, list[str]]  # its title, its introduction and its parts

MAX_GROUPS = 100
ERROR_COLUMNS = {
    "group": ("Utterances of", ""),
    "wer": ("WER", ".2%"),
    "wer_interval": ("95% interval", ""),
    "cer": ("CER", ".2%"),
    "cer_interval": ("95% interval", ""),
    "substitutions": ("Substitutions", ",d"),
    "deletions": ("Deletions", ",d"),
    "insertions": ("Insertions", ",d"),
    "words": ("Words", ",d"),
}
ABX_SCORES = {"within_speaker": "Within speakers", "across_speaker": "Across speakers", "any_speaker": "Any speaker"}
PROBE_SCORES = {"per": "PER", "wer": "WER", "cer": "CER", "accuracy": "Accuracy"}
PROBE_COLUMNS = {
    "learning_rate": ("Learning rate", "g"),
    **{name: (title, ".2%") for name, title in PROBE_SCORES.items()},
    "loss": ("Loss", ".3f"),
    "step": ("At step", ",d"),
    "skipped_updates": ("Updates skipped", ",d"),
    "mark": ("", ""),
}


def measure_sections(run: Run) -> Iterator[str]:
    writers: dict[str, Callable[[Any], Section]]
    writers = {"score": _score, "align": _align, "sweep": _sweep, "abx": _abx}
    for stage, stored in measured(run):
        call = stage.calls[0]
        title, about, parts = writers[call["command"]](stored["result"])
        source = call["arguments"].get("corpus") or call["arguments"]["source"]
        audio = source[0] if isinstance(source, list) else source
        is_units = str(call["arguments"]["model"]).endswith(".safetensors")
        subject = f"From {'the units of ' if is_units else ''}{call['subject']}, on {audio}."
        yield page.section(f"{title}: {stage.name}", f"{subject} {about}", parts)


def probe_section(run: Run, stage: Stage) -> str:
    rows, curves = probe_rows(run, stage), read_curves(run.folder / stage.part)
    colours = dict(zip(stage.settings["model"]["learning_rates"], cycle(plots.COLOURS)))
    weights = [
        plots.Line(f"{row['learning_rate']:g}", dict(enumerate(row["layer_weights"])), colours[row["learning_rate"]])
        for row in rows
        if "layer_weights" in row
    ]
    drawn = {"Weight of each layer": plots.line_plot(weights, "layer", percent=True)} if weights else {}
    titles = {
        f"valid/{name}": f"Validation {title if title.isupper() else title.lower()}"
        for name, title in PROBE_SCORES.items()
    }
    for metric, title in (titles | {"train/loss": "Training loss"}).items():
        lines = [plots.Line(f"{rate:g}", curves[name_at(metric, rate)], colour) for rate, colour in colours.items()]
        if logged := [line for line in lines if line.points]:
            drawn[title] = plots.line_plot(logged, "step", percent=metric in titles)
    marked = [row | {"mark": "best" if row["best"] else None} for row in rows]
    about = (
        f"SUPERB's probe for the task {stage.facts['probe']}, on a frozen encoder. A line or a row is one learning "
        "rate, and rows and weights are from its best validation. Layer 0 is the first layer's input."
    )
    if unscored := max((row.get("unscored", 0) for row in rows), default=0):
        about += f" {unscored:,} validation utterances are not scored, for want of a label that the probe knows."
    if not stage.settings["model"]["normalize_layers"]:
        about += " The layers are not normalised, so one with small values needs more weight to count as much."
    return page.section(f"Probe: {stage.part}", about, [page.table(marked, PROBE_COLUMNS), page.panels(drawn)])


def _score(result: dict[str, Any]) -> Section:
    rows: Rows = [result | {"group": "all"}]
    for kind in ("language", "speaker"):
        rows += [row | {"group": f"{kind} {row[kind] or 'unknown'}"} for row in result.get(f"by_{kind}", ())]
    shown = [row | {name: interval(row[name]) for name in ("wer_interval", "cer_interval")} for row in rows]
    about = "Decoding is greedy."
    if "lm_weight" in result:
        about = (
            f"The language model has a weight of {result['lm_weight']:g} and a word score of {result['word_score']:g}."
        )
    elif result.get("beam", 1) > 1:
        joint = f", and CTC has a weight of {result['ctc_weight']:g}" if result["ctc_weight"] else ""
        about = f"The decoder searches with a beam of {result['beam']}{joint}."
    if shared := result.get("also_tuned_on"):
        about += f" They were tuned on {shared:,} of these very utterances, so the scores are too good."
    if len(rows) > MAX_GROUPS:
        about += f" These are the first {MAX_GROUPS} rows, and its result.json has the others."
    parts = [page.table(shown[:MAX_GROUPS], ERROR_COLUMNS)]
    if (other := result.get("against")) and other["wer"] is not None:
        name = other["other"].removesuffix(f"/{ERRORS_FILE}")
        parts.append(
            page.paragraph(
                f"{name} has a WER of {other['wer']:.2%}. This one's differs by "
                f"{100 * other['wer_difference']:+.2f} points, with p = {other['wer_p_value']:.2g} in a paired test."
            )
        )
    return "Error rates", about, parts


def _align(result: dict[str, Any]) -> Section:
    columns = {
        "out": ("Times", ""),
        "words": ("Words", ""),
        "utterances": ("Aligned", ",d"),
        "doubtful": ("Doubtful", ",d"),
        "untranscribed": ("Untranscribed", ",d"),
        "seconds": ("Seconds", ",.0f"),
    }
    about = "The times are model-labelled. In a doubtful utterance, the model hardly hears the transcript."
    return "Alignment", about, [page.table([result], columns)]


def _sweep(rows: Rows) -> Section:
    drawn = {
        title: plots.line_plot([_line(rows, key, title)], "layer", alone=False)
        for key, title in LAYER_SCORES.items()
        if key in rows[0]
    }
    return "Layers", " ".join(text for key, text in EXPLANATIONS.items() if key in rows[0]), [page.panels(drawn)]


def _abx(rows: Rows) -> Section:
    scores = {key: title for key, title in ABX_SCORES.items() if rows[0].get(key) is not None}
    columns = {"layer": ("Layer", "d")} | {key: (title, ".2f") for key, title in scores.items()}
    parts = [page.table(rows, columns | {"items": ("Items", ",d")})]
    if len(rows) > 1:
        lines = [_line(rows, *score, colour) for score, colour in zip(scores.items(), plots.COLOURS, strict=False)]
        parts.append(page.panels({"ABX error, in percent": plots.line_plot(lines, "layer")}))
    about = "The percentage of triplets in which a phone lies nearer to another phone than to its own. Chance is 50."
    return "ABX", about, parts


def _line(rows: Rows, key: str, title: str, colour: str = plots.COLOURS[0]) -> plots.Line:
    return plots.Line(title, {row["layer"]: row[key] for row in rows}, colour)
