"""What a stage has cost so far, from the record of its attempts or, where there is none, from its logs."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from hubert_lightning.runs.stages import LOG_FILE, SCRIPT_FILE, Run, Stage
from hubert_lightning.training.attempts import Attempt, read_attempts
from hubert_lightning.training.wandb_run import STEP_KEY

SPEED_KEY = "speed/audio_seconds_per_second"


@dataclass(frozen=True)
class Cost:
    hours: float = 0.0
    """During which any of its processes worked. Time in a queue is left out."""
    gpu_hours: float | None = 0.0
    """None where the number of GPUs is not known."""
    gpus: tuple[str, ...] = ()
    codes: tuple[str, ...] = ()
    is_estimate: bool = False

    @property
    def row(self) -> dict[str, Any]:
        return {"hours": self.hours, "gpu_hours": self.gpu_hours, "gpu": ", ".join(self.gpus) or None}


def total(costs: Iterable[Cost]) -> Cost:
    costs = list(costs)
    gpu_hours = [cost.gpu_hours for cost in costs if cost.gpu_hours is not None]
    return Cost(
        sum(cost.hours for cost in costs),
        sum(gpu_hours) if any(gpu_hours) or len(gpu_hours) == len(costs) else None,
        tuple(dict.fromkeys(gpu for cost in costs for gpu in cost.gpus)),
        tuple(dict.fromkeys(code for cost in costs for code in cost.codes)),
        any(cost.is_estimate for cost in costs),
    )


def stage_cost(run: Run, stage: Stage, metrics: list[dict[str, Any]]) -> Cost:
    notes, logged_seconds = run.notes(stage), 0.0
    attempts = read_attempts((run.folder / stage.outputs[0]).parent if stage.kind == "train" else notes)
    if not attempts and not run.has_begun(stage):
        return Cost()
    if stage.kind == "train":
        logged_seconds = training_seconds(metrics, stage.settings["data"]["batch_seconds"])
    if not attempts:  # only a stage that ran to its end outside SLURM has this line
        times = re.findall(rf"^{re.escape(stage.name)} took ([\d.]+) s$", run.note(stage, LOG_FILE), re.MULTILINE)
        logged_seconds = max([logged_seconds, *map(float, times[-1:])])
    return cost_of(attempts, logged_seconds, _gpus_asked_for(run.note(stage, SCRIPT_FILE)))


def cost_of(attempts: list[Attempt], logged_seconds: float, gpus: int | None = None) -> Cost:
    """The log serves for work that was done, wholly or partly, by a release that recorded no attempts."""
    seconds, reached = 0.0, -math.inf
    for attempt in attempts:  # ranks and the tasks of an array overlap
        seconds += max(0.0, attempt.end - max(attempt.start, reached))
        reached = max(reached, attempt.end)
    if not attempts:
        return Cost(logged_seconds / 3600, None if gpus is None else gpus * logged_seconds / 3600, is_estimate=True)
    on_gpus = [attempt for attempt in attempts if attempt.gpu]
    # A killed process may lose a minute of its record, so a little more in the log says nothing.
    scale = logged_seconds / seconds if 0 < 1.1 * seconds < logged_seconds else 1.0
    return Cost(
        scale * seconds / 3600,
        scale * sum(attempt.end - attempt.start for attempt in on_gpus) / 3600,
        tuple(dict.fromkeys(str(attempt.gpu) for attempt in on_gpus)),
        tuple(dict.fromkeys(attempt.code for attempt in attempts)),
        is_estimate=scale > 1,
    )


def training_seconds(metrics: list[dict[str, Any]], batch_seconds: float) -> float:
    """Of the updates alone. Those that were made again after a crash count again."""
    seconds, steps = 0.0, [0]
    for row in metrics:
        if row.get(SPEED_KEY):
            while steps[-1] >= row[STEP_KEY] > 0:
                steps.pop()
            seconds += (row[STEP_KEY] - steps[-1]) * batch_seconds / row[SPEED_KEY]
            steps.append(row[STEP_KEY])
    return seconds


def _gpus_asked_for(script: str) -> int | None:
    if not (nodes := re.search(r"^#SBATCH --nodes=(\d+)$", script, re.MULTILINE)):
        return None
    gpus = re.search(r"^#SBATCH --gres=gpu.*:(\d+)$", script, re.MULTILINE)
    return int(nodes[1]) * int(gpus[1]) if gpus else 0
