"""One row of a comparison: a run, or one of its trained models, sets of units or measurements."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from hubert_lightning.runs.costs import Cost
from hubert_lightning.settings.reading import leaves
from hubert_lightning.training.logged import Curves

UNKNOWN: Any = type("Unknown", (), {"__repr__": lambda _: "not known"})()
"""Stands for what has not been made yet, or was not recorded. It differs from nothing."""
NOT_RECORDED = "not recorded"


@dataclass(frozen=True)
class Data:
    """A corpus, labels or phone times. Only the contents count, and the name is for the reader."""

    fingerprint: str
    name: str = field(default="", compare=False)

    def __str__(self) -> str:
        return f"{self.name} ({self.fingerprint[:8]})" if self.name else self.fingerprint[:8]


@dataclass
class Arm:
    run: str
    part: str
    """The round or other part of the recipe. It is empty for a whole run, and for a folder of `hubert fit`."""
    kind: str
    """run, pre-training, autoencoder, units, fine-tuning, probe, score, align, sweep or abx."""
    state: str
    settings: dict[str, Any]
    """By their dotted names."""
    cost: Cost
    scores: dict[str, Any] = field(default_factory=dict)
    basis: dict[str, Any] = field(default_factory=dict)
    """What two arms must share for their scores to be compared, by the words for it."""
    targets: Any = None
    """Arms with the same targets are set side by side, whatever their names."""
    curves: Curves = field(default_factory=dict)
    cause: str | None = None
    """Of a failure."""


def dotted(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A class stands under its setting's own name, with or without options."""
    return {name.removesuffix(".class_path"): value for name, value in leaves(settings).items()}


def known(values: list[Any]) -> Any:
    """The one value or all of them, unless any is missing."""
    if any(value is None or value is UNKNOWN for value in values):
        return UNKNOWN
    return values[0] if len(values) == 1 else values or None


def code_of(cost: Cost) -> Any:
    """Work that has no record of its time has none of its code, and came first."""
    return " then ".join([*[NOT_RECORDED] * cost.is_estimate, *cost.codes]) or UNKNOWN
