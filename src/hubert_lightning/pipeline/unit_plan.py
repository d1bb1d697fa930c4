"""Planning the stages that make a set of units: cluster, label and score."""

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from hubert_lightning.errors import UserError
from hubert_lightning.models.config import EncoderConfig
from hubert_lightning.pipeline.inputs import Input
from hubert_lightning.pipeline.named_models import Shape
from hubert_lightning.pipeline.recipe import Units
from hubert_lightning.pipeline.shared_units import SharedUnits
from hubert_lightning.runs.stages import Stage
from hubert_lightning.settings.classes import name_of
from hubert_lightning.units.features import is_model, open_features, require_learned_codebook
from hubert_lightning.units.features.base import context_reach

if TYPE_CHECKING:
    from hubert_lightning.pipeline.plan import Plan


@dataclass(frozen=True)
class PlannedUnits:
    """One set of units."""

    folder: str | None
    """In the run, unless all its labels are borrowed."""
    labels: list[str]
    """For each corpus. The validation's come last."""
    shared: list[str]
    """The paths that it was named by, if it was made elsewhere."""


def plan_units(
    plan: "Plan", name: str, targets: list[Units | SharedUnits], labelled: list[Input]
) -> list[PlannedUnits]:
    """Cluster, label and score whatever has not been made elsewhere."""
    own = [units for units in targets if isinstance(units, Units) or units.codebook]
    folders = iter(f"{name}/units{number if len(own) > 1 else ''}" for number in range(1, len(own) + 1))
    planned, clusterings, identities, labellings, scorings = [], [], [], [], []
    for units in targets:
        borrowed: list[str | None] = [None] * len(labelled)
        if isinstance(units, SharedUnits):
            borrowed = units.labels_for(labelled)
            if not units.codebook:
                planned.append(PlannedUnits(None, list(filter(None, borrowed)), units.names))
                continue
        folder = next(folders)
        call, identity, features = _clustering(plan, name, units) if isinstance(units, Units) else _copying(units)
        clusterings.append(call | {"codebook": f"{folder}/codebook.safetensors"})
        identities.append(identity)
        labels = [found or f"{folder}/labels/{each.name}" for each, found in zip(labelled, borrowed, strict=True)]
        coding = {key: clusterings[-1][key] for key in ("codebook", "precision")}
        for each, location in zip(labelled, labels, strict=True):
            if location not in borrowed:
                labellings.append({"corpus": each.location, "labels": location} | coding)
        scoring = {"folder": folder, "features": features, "phones": plan.phones, "phone_tier": plan.phone_tier}
        scorings.append(scoring | ({"labels": borrowed[-1]} if borrowed[-1] else {}))
        planned.append(PlannedUnits(folder, labels, units.names if isinstance(units, SharedUnits) else []))
    if not own:
        return planned

    settings = {"targets": identities, "train": [each.fingerprint for each in plan.train]}
    plan.stages.append(Stage(f"{name}.cluster", "cluster", clusterings, [c["codebook"] for c in clusterings], settings))
    outputs, traces = ([f"{call['labels']}/{end}" for call in labellings] for end in ("labels.json", "*.tar"))
    plan.stages.append(Stage(f"{name}.label", "label", labellings, outputs, {"valid": plan.valid.fingerprint}, traces))
    outputs = [f"{call['folder']}/quality.json" for call in scorings]
    plan.stages.append(Stage(f"{name}.evaluate", "evaluate", scorings, outputs, {"phones": plan.alignments}))
    return planned


def _clustering(plan: "Plan", name: str, units: Units) -> tuple[dict[str, Any], dict[str, Any], str]:
    """The arguments of `cluster`, what decides its result, and the features' name."""
    call = units.arguments | {"sampling": asdict(plan.recipe.sampling)}
    identity = dict(call)
    shape = None
    if is_model(units.features):
        call["features"], shape, identity["features"] = plan.models.find(name_of(units.features))
    if units.choose_quantizer()[0].is_learned_by_model:
        layers = plan.models.codebook_layers(name_of(units.features)) if shape else []
        require_learned_codebook(name_of(units.features), layers, units.layer)
    _require_suitable(units, shape)
    if units.layer == "best":
        call["sweep"], judged_by = _sweep(plan, name)
        identity |= judged_by
    return call | {"corpus": [each.location for each in plan.train]}, identity, name_of(units.features)


def _copying(units: SharedUnits) -> tuple[dict[str, Any], dict[str, Any], str]:
    """The same for a given codebook. The run keeps a copy, since its labels mean nothing without it."""
    settings, fingerprint = (units.codebook_header[key] for key in ("settings", "fingerprint"))
    call = {"copy_of": str(units.codebook), "named": units.names[0], "fingerprint": fingerprint}
    call |= {"corpus": [], "features": None, "layer": None, "precision": settings.get("precision", "auto")}
    features = "a given model" if "encoder" in settings["features"] else settings["features"]["kind"]
    return call, {"codebook": fingerprint}, features


def _sweep(plan: "Plan", name: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arguments of the sweep that chooses a round's layer, and what decides its result."""
    begun = [each for stage in plan.begun if stage.name == f"{name}.cluster" for each in stage.settings["targets"]]
    # Phone times that are given later score the units, and leave the layer as it was chosen.
    if plan.phones and not any("transcripts" in each for each in begun):
        arguments = {"corpus": plan.valid.location, "phones": plan.phones, "phone_tier": plan.phone_tier}
        return arguments, {"phones": plan.alignments}
    inputs = (plan.valid, *plan.train)
    transcribed = next((each for each in inputs if each.has_transcripts and each.utterances > 1), None)
    if transcribed is None:
        raise UserError(
            f"`layer: best` in {name} compares layers by transcripts or phone times. "
            "Give a --valid with several transcribed utterances, or --phones, or the layer's number."
        )
    finetuning = plan.recipe.finetune
    symbols = finetuning.data.get("symbols") if finetuning and not finetuning.valid else None
    symbols = next((each["symbols"] for each in begun if "symbols" in each), symbols)
    identity = {"transcripts": transcribed.fingerprint, "symbols": symbols}
    return {"corpus": transcribed.location, "symbols": symbols}, identity


def _require_suitable(units: Units, model: Shape | None) -> None:
    """Check the layer and the context against the features."""
    if isinstance(model, EncoderConfig) == (units.layer is None):
        raise UserError(f"Units of {name_of(units.features)} need {'a' if units.layer is None else 'no'} `layer`.")
    if isinstance(model, EncoderConfig):
        context_reach(units.context, model.input_spec.frame_rate)
        if isinstance(units.layer, int):
            model.require_layer(units.layer)
    else:  # an autoencoder has the frames of its input
        open_features("gammatone" if model else units.features, None, units.standardize, units.context)
