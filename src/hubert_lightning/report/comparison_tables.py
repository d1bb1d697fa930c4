"""A comparison's tables, which the terminal and the page share."""

import json
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

from hubert_lightning.report.columns import RESULT_COLUMNS, interval
from hubert_lightning.runs.comparing.arm import UNKNOWN, Arm, Data
from hubert_lightning.runs.comparing.sections import Section

MAX_SETTINGS_BESIDE_SCORES, MAX_ARMS_AS_COLUMNS, MAX_NAMED_ARMS = 3, 5, 5
ESTIMATES = "Times with ~ come from the logs, as no record was kept. They may leave out validation and other work."
SCORE_COLUMNS = {
    "loss": ("Loss", ".4f"),
    "masked_accuracy": ("Masked accuracy", ".2%"),
    "wer": ("WER", ".2%"),
    "wer_interval": ("95% interval", ""),
    "cer": ("CER", ".2%"),
    "per": ("PER", ".2%"),
}
SCORE_COLUMNS |= {key: column for key, column in RESULT_COLUMNS.items() if key not in ("units", *SCORE_COLUMNS)}
COST_COLUMNS = {
    "speed": ("Audio-s/s", ",.0f"),
    "wall_time": ("Wall time", "s"),
    "gpu_hours": ("GPU hours", "s"),
    "gpu": ("GPU", ""),
}
LEFT_TO_JSON = ("features", "context", "lattice", "scored_share", "cluster_purity")


@dataclass(frozen=True)
class Table:
    rows: list[dict[str, Any]]
    columns: dict[str, tuple[str, str]]
    """Each key's heading and, for numbers, their format."""
    is_of_settings: bool = False


def tables_of(section: Section) -> list[Table]:
    """The scores, with the settings that differ beside them wherever there is room."""
    texts = {name: list(map(as_text, values)) for name, values in section.differences.items()}
    beside, settings = _layout(texts, section.names)
    rows = [
        {"name": name, "state": _state(arm), "group": group}
        | _figures(arm)
        | {f"{setting} ": values[number] for setting, values in beside.items()}  # a score may have the same name
        for number, (name, arm, group) in enumerate(zip(section.names, section.arms, section.groups, strict=True))
    ]
    scores = {key: column for key, column in SCORE_COLUMNS.items() if key not in LEFT_TO_JSON}
    scores["accuracy"] = ("Speaker accuracy" if section.kind == "probe" else "Token accuracy", ".2%")
    columns = {"name": ("Name", "")} | {f"{setting} ": (setting, "") for setting in beside}
    columns |= {"group": ("Group", "")} | scores | {"step": ("At step", ",d")} | COST_COLUMNS | {"state": ("State", "")}
    if section.kind == "units" and len(rows) > 2 and not texts and _are_alike(section.arms):
        rows = [rows[0] | {"name": f"all {len(rows)}", "wall_time": None, "gpu_hours": None}]
    return [Table(rows, columns), *settings]


def _layout(texts: dict[str, list[str]], names: list[str]) -> tuple[dict[str, list[str]], list[Table]]:
    """The columns to put beside the scores, and any table of settings."""
    if len(texts) <= MAX_SETTINGS_BESIDE_SCORES:
        return texts, []
    if len(names) <= MAX_ARMS_AS_COLUMNS:
        return {}, [_by_arm(texts, names)]
    usual = {setting: Counter(values).most_common(1)[0][0] for setting, values in texts.items()}
    changes = [
        [f"{setting}={values[number]}" for setting, values in texts.items() if values[number] != usual[setting]]
        for number in range(len(names))
    ]
    if max(map(len, changes)) > MAX_SETTINGS_BESIDE_SCORES:
        return {}, [_by_value(texts, names)]
    rows = [{"setting": setting, "value": value} for setting, value in usual.items()]
    table = Table(rows, {"setting": ("Setting", ""), "value": ("Unless changed", "")}, is_of_settings=True)
    return {"changed": list(map(" ".join, changes))}, [table]


def as_text(value: Any) -> str:
    """As it would be typed in a flag."""
    if value is UNKNOWN:
        return "-"
    if isinstance(value, list):
        return f"[{', '.join(map(as_text, value))}]"
    if isinstance(value, float):
        return f"{value:.12g}"
    return str(value) if isinstance(value, str | Data) else json.dumps(value, default=str)


def _figures(arm: Arm) -> dict[str, Any]:
    figures = arm.scores | arm.cost.row | {"wer_interval": interval(arm.scores.get("wer_interval"))}
    about, seconds = "~" * arm.cost.is_estimate, round(3600 * arm.cost.hours)
    figures["wall_time"] = (
        f"{about}{seconds // 3600}:{seconds // 60 % 60:02}:{seconds % 60:02}" if arm.cost.hours else None
    )
    figures["gpu_hours"] = f"{about}{arm.cost.gpu_hours:,.2f}" if arm.cost.gpu_hours else None
    return figures


def _state(arm: Arm) -> str:
    made, steps = arm.scores.get("steps_made"), arm.settings.get("trainer.max_steps")
    return f"{arm.state} at {made:,} of {steps:,}" if made and steps and arm.state != "done" else arm.state


def _are_alike(arms: list[Arm]) -> bool:
    return all((arm.scores, arm.state) == (arms[0].scores, arms[0].state) for arm in arms)


def _by_arm(texts: dict[str, list[str]], names: list[str]) -> Table:
    rows = [{"setting": setting} | {str(n): text for n, text in enumerate(values)} for setting, values in texts.items()]
    headings = {str(number): (f"{name} ", "") for number, name in enumerate(names)}
    return Table(rows, {"setting": ("Setting", "")} | headings, is_of_settings=True)


def _by_value(texts: dict[str, list[str]], names: list[str]) -> Table:
    """A line for each value, which stays narrow however many arms there are."""
    rows = []
    for setting, values in texts.items():
        holders = defaultdict(list)
        for name, value in zip(names, values, strict=True):
            holders[value].append(name)
        ordered = sorted(holders.items(), key=lambda item: len(item[1]))
        for number, (value, own) in enumerate(ordered):
            is_usual = number == len(ordered) - 1 and len(own) > MAX_NAMED_ARMS
            arms = f"the other {len(own)}" if is_usual else ", ".join(own)
            rows.append({"setting": "" if number else setting, "value": value, "arms": arms})
    return Table(rows, {"setting": ("Setting", ""), "value": ("Value", ""), "arms": ("In", "")}, is_of_settings=True)
