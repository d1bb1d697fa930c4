"""Choosing a quantizer from the options of `hubert cluster`."""

import inspect
from typing import Any

from hubert_lightning.corpus.labels import MAX_UNITS
from hubert_lightning.errors import UserError, require_seed
from hubert_lightning.settings.classes import Choice, checked_options, find_class, name_of, options_of, with_options
from hubert_lightning.units.kmeans import KMeans
from hubert_lightning.units.kohonen import LAST_RADIUS, Kohonen, parse_lattice
from hubert_lightning.units.quantizer import Quantizer

QUANTIZERS = {
    "kmeans": "hubert_lightning.units.kmeans.KMeans",
    "kohonen": "hubert_lightning.units.kohonen.Kohonen",
    "learned": "hubert_lightning.units.quantizer.Learned",
}
CLUSTERS, ITERATIONS = 100, 25


def choose_quantizer(
    choice: Choice | None, clusters: int | None, lattice: str | None, radius: float | None, iterations: int, seed: int
) -> tuple[Quantizer, dict[str, Any]]:
    """The quantizer, and these arguments with its defaults filled in."""
    require_seed(seed)
    if iterations < 1:
        raise UserError("iterations must be at least 1.")
    if radius is not None and (lattice is None or not 0.01 <= radius < float("inf")):
        raise UserError("radius is a Kohonen net's, so it needs a lattice, and must be at least 0.01.")
    choice = choice or ("kmeans" if lattice is None else "kohonen")
    kind = find_class(choice, Quantizer, QUANTIZERS, "quantizer")  # type: ignore[type-abstract]
    if (kind is Kohonen) != (lattice is not None) or (kind is Kohonen and options_of(choice)):
        raise UserError("The quantizer kohonen is set by a lattice, as in 10x10, and no other takes one.")
    settings: dict[str, Any] = dict.fromkeys(("quantizer", "lattice", "radius"))
    settings |= {"iterations": iterations, "seed": seed}

    quantizer: Quantizer
    if lattice is not None:
        quantizer = net = Kohonen(*parse_lattice(lattice), iterations, radius or LAST_RADIUS, seed)
        if clusters not in (None, net.clusters):
            raise UserError(f"A {lattice} lattice has {net.clusters} units, not {clusters}. Set clusters to match.")
        clusters = net.clusters
        settings |= {"lattice": net.lattice, "radius": net.radius}
    else:
        takes = inspect.signature(kind).parameters
        for name, is_given in (("clusters", clusters is not None), ("iterations", iterations != ITERATIONS)):
            if is_given and name not in takes:
                raise UserError(f"The quantizer {name_of(choice)} takes no {name}. Leave that out.")
        if clusters is None and "clusters" in takes:
            clusters = CLUSTERS
        shared = {"clusters": clusters, "iterations": iterations, "seed": seed}
        options = checked_options(kind, choice, tuple(shared))
        quantizer = kind(**{name: value for name, value in shared.items() if name in takes}, **options)
        if kind is not KMeans:
            settings["quantizer"] = with_options(name_of(choice), options)
    if clusters is not None and not 2 <= clusters <= MAX_UNITS:
        raise UserError(f"clusters must be from 2 to {MAX_UNITS}, not {clusters}.")
    return quantizer, settings | {"clusters": clusters}
