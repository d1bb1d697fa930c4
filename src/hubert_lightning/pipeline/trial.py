"""Running a recipe as a trial of a wandb sweep."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from hubert_lightning.runs.scores import results
from hubert_lightning.runs.stages import FINETUNE, Run
from hubert_lightning.training.tracking import WandbConfig
from hubert_lightning.training.wandb_run import STEP_KEY, trial_id
from hubert_lightning.training.wandb_trial import Trial

log = logging.getLogger(__name__)


@contextmanager
def as_trial(run: Run) -> Iterator[None]:
    """Under `wandb agent`, keep one wandb run open for all the stages, and end it with the table of results."""
    if not trial_id():
        yield
        return
    log.info("This is a trial of a wandb sweep, and its folder is %s", run.folder)
    wandb_run = replace(WandbConfig(group=run.group, name=trial_id()), **run.wandb).start(run.folder)
    with Trial.holding(wandb_run):
        yield
        figures = {STEP_KEY: _last_step(run)}
        for row in results(run):
            numbers = {name: value for name, value in row.items() if isinstance(value, int | float)}
            figures |= {f"{row['units'] or FINETUNE}/{name}": value for name, value in numbers.items()}
        wandb_run.send(lambda started: started.log(figures))


def _last_step(run: Run) -> float:
    last = run.maker(run.model) if run.model else None
    return last.settings["trainer"]["max_steps"] if last else 0
