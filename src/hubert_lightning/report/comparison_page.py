"""The page of `hubert compare`. It has no script: pointing at a name picks out its curves by CSS alone."""

import colorsys
from collections import defaultdict
from html import escape

from hubert_lightning.report import page, plots
from hubert_lightning.report.comparison_tables import ESTIMATES, tables_of
from hubert_lightning.runs.comparing.sections import Section
from hubert_lightning.runs.costs import SPEED_KEY

GOLDEN_SHARE = 0.382  # of the colour circle. Successive hues then stay far apart.
CURVES = {  # the caption, and whether it is a percentage
    "valid/loss": ("Validation loss", False),
    "valid/masked_accuracy": ("Validation masked accuracy", True),
    "valid/wer": ("Validation WER", True),
    "valid/cer": ("Validation CER", True),
    "valid/per": ("Validation PER", True),
    "valid/accuracy": ("Validation accuracy", True),
    "valid/effective_rank": ("Effective rank", False),
    "train/loss": ("Training loss", False),
    "train/gradient_norm": ("Gradient norm", False),
    "train/learning_rate": ("Learning rate", False),
    SPEED_KEY: ("Audio-seconds per second", False),
}
BEST = dict.fromkeys(("loss", "wer", "cer", "per", "abx_within", "abx_across", "abx_any"), min) | dict.fromkeys(
    ("masked_accuracy", "accuracy", "pnmi", "frame_accuracy", "phone_purity", "layer_pnmi"), max
)
ABOUT = {
    "run": "Wall time is that of a run's stages, added up, without any wait in a queue.",
    "pre-training": "Scores are from each model's latest validation. A training loss follows its own masks and "
    "weights, so it compares only arms that share those.",
    "autoencoder": "The loss is the mean squared error, at each autoencoder's latest validation.",
    "units": "Scores are from the validation audio. The time is that of clustering, labelling and scoring.",
    "fine-tuning": "Scores are from each model's latest validation, with no language model.",
    "probe": "Each row is a probe's best learning rate, at its best validation.",
    "abx": "Errors are in percent, at each model's best layer.",
    "sweep": "Each row is a model's best layer.",
}
STYLE = """
.best { font-weight: 700 }
.key { display: flex; flex-wrap: wrap; gap: .1rem 1rem; margin: 1rem 0 0; padding: 0; font-size: .9rem }
.key li { list-style: none; cursor: default }
.key li::before, td.arm::before { content: ""; display: inline-block; width: .7em; height: .7em; margin-right: .4em;
  border-radius: 50%; background: var(--colour) }
section:has(.arm:hover) svg .arm { opacity: .12 }
"""
# For each name. A finger's touch counts as pointing.
OWN_STYLE = """.a{0} {{ --colour: {1} }} section:has(.a{0}:hover) svg .a{0} {{ opacity: 1 }}
section:has(.a{0}:hover) :is(li, td).a{0} {{ text-decoration: underline }}
"""


def comparison_page(sections: list[Section], left_out: list[str]) -> bytes:
    numbers: dict[str, int] = defaultdict(lambda: len(numbers))  # a name has one colour throughout
    written = [_section(section, numbers) for section in sections]
    about = "Only the settings that differ are shown. The best of the scores that can be compared is in bold."
    if numbers:
        about += " Point at a name or a curve to pick it out."
    if any(arm.cost.is_estimate for section in sections for arm in section.arms):
        about += f" {ESTIMATES}"
    runs = list(dict.fromkeys(arm.run for section in sections for arm in section.arms))
    title = f"Comparison of {len(runs)} runs" if len(runs) > 1 else f"Comparison within {runs[0]}"
    style = STYLE + "".join(OWN_STYLE.format(number, _colour(number)) for number in numbers.values())
    return page.page(title, [page.paragraph(about), *map(page.notice, left_out), *written], style)


def _section(section: Section, numbers: dict[str, int]) -> str:
    scores, *settings = tables_of(section)
    classes = _best_cells(section)
    drawn = [(name, arm) for name, arm in zip(section.names, section.arms, strict=True) if arm.curves]
    marks = {name: f"arm a{numbers[name]}" for name, _ in drawn}
    for name, own in zip(section.names, classes, strict=True):
        own |= {"name": marks[name]} if name in marks else {}
    panels = {}
    for metric, (caption, percent) in CURVES.items():
        lines = [
            plots.Line(name, arm.curves[metric], _colour(numbers[name]), css_class=marks[name])
            for name, arm in drawn
            if metric in arm.curves
        ]
        if lines:
            panels[caption] = plots.line_plot(lines, "step", percent, alone=False)
    key = "".join(f'<li class="{mark}" dir="auto">{escape(name)}</li>' for name, mark in marks.items())
    parts = [
        *map(page.notice, section.cautions),
        page.table(scores.rows, scores.columns, classes),
        key and f'<ul class="key">{key}</ul>',
        page.panels(panels),
        *(page.table(table.rows, table.columns) for table in settings),
    ]
    return page.section(section.title, ABOUT.get(section.kind, ""), parts)


def _best_cells(section: Section) -> list[dict[str, str]]:
    classes: list[dict[str, str]] = [{} for _ in section.arms]
    for group in set(section.groups):
        for key, choose in BEST.items():
            values = {
                number: arm.scores[key]
                for number, arm in enumerate(section.arms)
                if section.groups[number] == group and arm.scores.get(key) is not None
            }
            if len(set(values.values())) > 1 and not (key in ("loss", "accuracy") and section.loss_settings):
                best = choose(values.values())
                for number in (number for number, value in values.items() if value == best):
                    classes[number][key] = "best"
    return classes


def _colour(number: int) -> str:
    if number < len(plots.COLOURS):
        return plots.COLOURS[number]
    shares = colorsys.hls_to_rgb(number * GOLDEN_SHARE % 1, 0.32 + 0.1 * (number % 3), 0.7)
    return "#" + "".join(f"{round(255 * share):02x}" for share in shares)
