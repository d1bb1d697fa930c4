"""Whether any stage reads the run's own video, which is prepared only then."""

from typing import TYPE_CHECKING

from hubert_lightning.fit.parsing import parse_fit_settings, task_of
from hubert_lightning.models.config import EncoderConfig
from hubert_lightning.pipeline.probes import probe_sees
from hubert_lightning.settings.classes import name_of
from hubert_lightning.units.codebook import Codebook
from hubert_lightning.units.features import is_model, open_features

if TYPE_CHECKING:
    from hubert_lightning.pipeline.plan import Plan


def reads_video(plan: "Plan") -> bool:
    recipe = plan.recipe
    for probe in (probe for probe in recipe.probes.values() if not (probe.train and probe.valid)):
        if probe.model.get("init_from", plan.models.last) not in plan.models.own and probe_sees(plan, probe):
            return True
    units = [*recipe.scored.values()]
    units += [each for own in recipe.rounds.values() for each in own.clusterings]
    tasks = [task_of(parse_fit_settings(each.fit, f"{name}.train")) for name, each in recipe.rounds.items()]
    starts = [task.settings.get("init_from") for task in tasks]
    specs = [task.encoder_shape(None).input_spec for task in tasks if not task.settings.get("init_from")]
    if recipe.finetune:
        if not recipe.rounds and recipe.finetune.model.get("streams") == "audio":
            return False
        starts.append(recipe.finetune.model.get("init_from", plan.models.last))
        if not starts[-1]:
            frontend = recipe.finetune.model.get("encoder", {}).get("frontend", "waveform")
            specs.append(EncoderConfig(frontend=frontend).input_spec)
    specs += [open_features(each.features, None, False).input_spec for each in units if not is_model(each.features)]
    specs += [Codebook.load(each.codebook).features.input_spec for each in plan.sharing.units if each.codebook]
    named = [*filter(None, starts), *(name_of(each.features) for each in units if is_model(each.features))]
    specs += [plan.models.find(name)[1].input_spec for name in named if name not in plan.models.own]
    return any(spec.sees for spec in specs)
