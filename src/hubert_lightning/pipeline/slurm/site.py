"""A SLURM site: where jobs go, and what each kind of stage asks for."""

import shlex
import sys
from dataclasses import dataclass, field, replace
from typing import Any, get_args

from hubert_lightning.errors import UserError
from hubert_lightning.runs.stages import Kind, Stage
from hubert_lightning.settings.reading import build, find_settings, merged, read_settings

# A run's jobs are found by their names, on the cluster that they were submitted from, and are not waited for.
OWN_OPTIONS = ("--job-name", "-J", "--array", "-a", "--clusters", "--cluster", "-M", "--wait", "-W")


@dataclass(frozen=True)
class Resources:
    partition: str | None = None
    account: str | None = None
    time: str | int = "24:00:00"
    """The time limit, as sbatch takes it."""
    nodes: int = 1
    """Nodes for training."""
    gpus: int = 1
    """GPUs per node. Clustering, measuring and each labelling task take one, and the other stages none."""
    gpu_type: str | None = None
    cpus: int = 8
    """CPUs per task. Training has a task per GPU."""
    memory: str | None = None
    """Per node, as in 64G."""
    array: int = 8
    """Tasks that share the shards when preparing and labelling."""
    warning_seconds: int = 300
    """How long before the time limit a job saves and requeues itself."""
    setup: list[str] = field(default_factory=list)
    """Shell lines to run first, such as `module load cuda`."""
    sbatch: list[str] = field(default_factory=list)
    """More sbatch options, such as `--qos=long`."""
    python: str = sys.executable
    """The interpreter on the compute nodes."""
    sustained_tflops: float = 270.0
    """What one GPU sustains, for --dry-run. `hubert doctor` measures it. The default was measured on an H100."""

    def __post_init__(self) -> None:
        if min(self.nodes, self.cpus, self.array, self.warning_seconds, self.gpus + 1) < 1:
            raise UserError("A site's nodes, cpus, array and warning_seconds must be at least 1, and gpus at least 0.")
        for value in (self.partition, self.account, self.time, self.gpu_type, self.memory, *self.sbatch):
            if "\n" in str(value):
                raise UserError(f"The site's setting {value!r} must be one line.")
        for line in self.sbatch:
            try:
                words = shlex.split(line, comments=True)
            except ValueError:
                raise UserError(f"The site's sbatch option {line!r} has a quote that is not closed.") from None
            if any(word.partition("=")[0] in OWN_OPTIONS or word[:2] in OWN_OPTIONS for word in words):
                raise UserError(f"With {line}, a run's jobs could not be followed. Take it out of the site's `sbatch`.")

    @property
    def tasks_per_node(self) -> int:
        return max(1, self.gpus)


Site = dict[Kind, Resources]


def resources_for(stage: Stage, site: Site) -> Resources:
    """Only pre-training's updates are large. Other training takes no more devices than an update has packs."""
    only_copies = stage.kind == "cluster" and all("copy_of" in call for call in stage.calls)
    resources = site["evaluate" if only_copies else stage.kind]
    if stage.kind != "train" or stage.trains_a_round:
        return resources
    packs = stage.packs_per_update
    nodes = min(resources.nodes, max(1, packs // resources.tasks_per_node))
    return replace(resources, nodes=nodes, gpus=min(resources.gpus, packs))


def read_site(name: str, overrides: dict[str, Any]) -> Site:
    path = find_settings(name, ["sites"])
    shared = merged(read_settings(path), overrides)
    by_kind = shared.pop("stages", None) or {}
    if not isinstance(by_kind, dict) or not all(
        kind in get_args(Kind) and isinstance(own, dict) for kind, own in by_kind.items()
    ):
        raise UserError(f"`stages` in {path} takes settings under these names: {', '.join(get_args(Kind))}.")
    gpus = build(Resources, shared, path).gpus
    one_gpu = {"gpus": min(1, gpus), "nodes": 1}
    usual: dict[str, dict[str, Any]] = {"train": {}, "cluster": one_gpu, "label": one_gpu}
    usual["measure"] = merged(one_gpu, by_kind.get("cluster", {}))  # a site's place for one job with one GPU
    return {
        kind: build(Resources, merged(shared, usual.get(kind, {"gpus": 0, "nodes": 1}), by_kind.get(kind, {})), path)
        for kind in get_args(Kind)
    }
