"""`hubert compare`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hubert_lightning.errors import UserError
from hubert_lightning.report.comparison_page import comparison_page
from hubert_lightning.report.comparison_tables import ESTIMATES, Table, tables_of
from hubert_lightning.runs.comparing.arm import UNKNOWN, Data
from hubert_lightning.runs.comparing.reading import read_arms
from hubert_lightning.runs.comparing.sections import Section, sections_of
from hubert_lightning.system.files import atomic_write


class Comparison(dict):
    """What --json prints, with a layout of its own for a terminal."""

    def __init__(self, sections: list[Section], left_out: list[str], page: Path) -> None:
        super().__init__(sections=list(map(_described, sections)), left_out=left_out, page=str(page))
        self.sections = sections

    def blocks(self) -> Iterator[str | list[dict[str, Any]]]:
        for section in self.sections:
            yield section.title
            for table in tables_of(section):
                yield from (_as_text(table), "")
            if cautions := section.cautions:
                yield from (*(f"! {caution}" for caution in cautions), "")
        if any(arm.cost.is_estimate for section in self.sections for arm in section.arms):
            yield ESTIMATES
        yield from self["left_out"]
        yield f"The page with the curves is {self['page']}"


def compare(runs: list[Path], out: Path = Path("compare.html")) -> Comparison:
    """Show the settings in which runs differ, with their scores, speed and cost, and write a page with their curves.

    Args:
        runs: Folders of `hubert run`, `finetune`, `probe` or `fit`, finished or not. A run's rounds are compared
            with each other too, and RUN/ROUND stands for that round alone.
        out: The page to write.
    """
    out = Path(out)
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise UserError(f"--out is the page to write, so give a name that ends in .html, and not {out}.")
    arms, left_out = read_arms(runs)
    sections = sections_of(arms)
    with atomic_write(out) as file:
        file.write(comparison_page(sections, left_out))
    return Comparison(sections, left_out, out)


def _as_text(table: Table) -> list[dict[str, Any]]:
    """Scores stand under their keys, which are shorter than the page's headings."""
    return [
        {
            heading if table.is_of_settings else key: None if row.get(key) is None else format(row[key], form)
            for key, (heading, form) in table.columns.items()
        }
        for row in table.rows
    ]


def _described(section: Section) -> dict[str, Any]:
    rows = []
    for number, arm in enumerate(section.arms):
        row = {"name": section.names[number], "run": arm.run, "part": arm.part or None, "state": arm.state}
        row["group"] = section.groups[number]
        settings = {name: _plain(values[number]) for name, values in section.differences.items()}
        scores = {name: value for name, value in arm.scores.items() if name != "units" and value is not None}
        cost = arm.cost.row | {"is_estimate": arm.cost.is_estimate}
        rows.append(row | {"settings": settings, "scores": scores, "cost": cost})
    return {"title": section.title, "kind": section.kind, "cautions": section.cautions, "rows": rows}


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_plain, value))
    return None if value is UNKNOWN else str(value) if isinstance(value, Data) else value
