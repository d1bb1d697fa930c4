"""Planning the stages that make a set of units: cluster, label and score."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from hubert_lightning.errors import UserError
from hubert_lightning.models.config import EncoderConfig
from hubert_lightning.pipeline.inputs import Input
from hubert_lightning.pipeline.named_models import Shape
from hubert_lightning.pipeline.recipe import Units
from hubert_lightning.runs.stages import Stage
from hubert_lightning.settings.classes import name_of
from hubert_lightning.units.features import is_model, open_features, require_learned_codebook
from hubert_lightning.units.features.base import context_reach

if TYPE_CHECKING:
    from hubert_lightning.pipeline.plan import Plan


def plan_units(plan: "Plan", name: str, targets: list[Units], labelled: list[Input]) -> list[str]:
    """Cluster, label and score. Returns the folder of each set of units."""
    folders = [f"{name}/units{number if len(targets) > 1 else ''}" for number in range(1, len(targets) + 1)]
    clusterings: list[dict[str, Any]] = []
    identities = []
    for folder, units in zip(folders, targets, strict=True):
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
        corpora = [each.location for each in plan.train]
        clusterings.append(call | {"corpus": corpora, "codebook": f"{folder}/codebook.safetensors"})
        identities.append(identity)
    settings = {"targets": identities, "train": [each.fingerprint for each in plan.train]}
    plan.stages.append(Stage(f"{name}.cluster", "cluster", clusterings, [c["codebook"] for c in clusterings], settings))

    calls = [
        {"corpus": each.location, "labels": f"{folder}/labels/{each.name}"}
        | {key: clustering[key] for key in ("codebook", "precision")}
        for folder, clustering in zip(folders, clusterings, strict=True)
        for each in labelled
    ]
    outputs, traces = ([f"{call['labels']}/{end}" for call in calls] for end in ("labels.json", "*.tar"))
    plan.stages.append(Stage(f"{name}.label", "label", calls, outputs, {"valid": plan.valid.fingerprint}, traces))

    calls = [
        {
            "folder": folder,
            "features": name_of(units.features),
            "phones": plan.phones,
            "phone_tier": plan.phone_tier,
        }
        for folder, units in zip(folders, targets, strict=True)
    ]
    outputs = [f"{folder}/quality.json" for folder in folders]
    plan.stages.append(Stage(f"{name}.evaluate", "evaluate", calls, outputs, {"phones": plan.alignments}))
    return folders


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
