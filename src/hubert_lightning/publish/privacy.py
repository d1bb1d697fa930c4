"""What may be published of a checkpoint and a codebook. Entries are let through by name, so a new one stays private."""

import logging
import re
from dataclasses import replace
from typing import Any

from torch import Tensor

from hubert_lightning.checkpoint.format import ENCODER_PREFIX, TEACHER_PREFIX
from hubert_lightning.errors import UserError
from hubert_lightning.tasks.base import find_task
from hubert_lightning.tasks.stored import OPTIMIZER_SETTINGS, default_settings
from hubert_lightning.units.codebook import Codebook

log = logging.getLogger(__name__)

# A speaker probe holds its speakers' ids, and a user's own task may hold anything.
WHOLE_TASKS = ("pretrain", "online", "ctc", "decoder", "autoencoder")
FOR_COMMANDS = ("format", "version", "encoder", "vocabulary", "decoder", "codebooks")
FOR_THE_TASK = ("task", "objective", "targets", "validation_errors")
PRIVATE_SETTINGS = ("init_from", *OPTIMIZER_SETTINGS)  # a path, and classes that only training needs
CODEBOOK_SETTINGS = ("features", "context", "clusters", "lattice", "radius", "precision")
LOCATION = re.compile(r"/[\w.]|~\w*/|\w+://")  # the start of an absolute path or a URL


def public_model(description: dict[str, Any], weights: dict[str, Tensor]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    _require_no_location(description["encoder"], "The encoder's")
    public = {name: description[name] for name in FOR_COMMANDS if name in description}
    if description.get("task") in WHOLE_TASKS:
        public |= {name: description[name] for name in FOR_THE_TASK if name in description}
        settings = description["settings"]["model"] | {"encoder": description["encoder"]}
        public["settings"] = {"model": {name: settings[name] for name in settings if name not in PRIVATE_SETTINGS}}
        usual = default_settings(find_task(description["task"]).data_class)  # a user's DataModule may have more
        public["batches"] = {name: value for name, value in description["batches"].items() if name in usual}
        return public, weights

    prefixes = [ENCODER_PREFIX]
    for name, prefix in (("codebooks", TEACHER_PREFIX), ("vocabulary", "network.head."), ("decoder", "network.")):
        if name in description:
            prefixes.append(prefix)
    if "task" in description:
        log.warning(
            "The settings of the task %s, and the weights that only it reads, are left out.", description["task"]
        )
    return public, {name: tensor for name, tensor in weights.items() if name.startswith(tuple(prefixes))}


def public_codebook(codebook: Codebook) -> Codebook:
    """It keeps its fingerprint, which depends on the features and the centroids alone."""
    settings = codebook.header["settings"]
    _require_no_location(settings["features"], "The codebook's")
    public = {name: settings[name] for name in CODEBOOK_SETTINGS if name in settings}
    if settings.get("quantizer") == "learned":
        public["quantizer"] = "learned"
    return replace(codebook, header=codebook.header | {"settings": public})


def _require_no_location(value: Any, whose: str, name: str = "") -> None:
    """The options of a user's own class cannot be left out, as it could not be built without them."""
    if isinstance(value, dict):
        for key, each in value.items():
            _require_no_location(each, whose, key)
    elif isinstance(value, list | tuple):
        for each in value:
            _require_no_location(each, whose, name)
    elif isinstance(value, str) and LOCATION.match(value):
        raise UserError(
            f"{whose} option {name} is {value}. An export would reveal that location, and need it in order to open. "
            "Let the class take a relative path, or keep what it reads among its weights."
        )
