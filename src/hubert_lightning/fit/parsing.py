"""Checking the settings of `hubert fit` without opening any data, as a run does before its first stage."""

import copy
from typing import Any

from jsonargparse import ArgumentParser, Namespace

from hubert_lightning.settings.reading import one_line_errors
from hubert_lightning.tasks import DEFAULT_TASK
from hubert_lightning.tasks.base import Task, find_task
from hubert_lightning.tasks.stored import default_settings
from hubert_lightning.training.trainer import Trainer


def parse_fit_settings(settings: dict[str, Any], place: object) -> Namespace:
    """Check names and types, and fill in the defaults."""
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--task", default=DEFAULT_TASK)
    task = find_task(settings.get("task", DEFAULT_TASK))
    for key, kind in {"model": task, "data": task.data_class, "trainer": Trainer}.items():
        parser.add_class_arguments(kind, key, fail_untyped=False)
    with one_line_errors(place):
        parsed = parser.parse_object(copy.deepcopy(settings))
    task_of(parsed)  # lets its settings check their own ranges
    return parsed


def task_of(parsed: Namespace) -> Task:
    """With no network yet."""
    alone = ArgumentParser()
    alone.add_class_arguments(find_task(parsed.task), "model", fail_untyped=False)
    return alone.instantiate_classes(Namespace(model=parsed.model.clone())).model


def size_for_task(size: dict[str, Any], task: str) -> dict[str, Any]:
    """A size serves any task. One that it was not written for gets no setting that it lacks, such as `objective`."""
    written_for = size.get("task", DEFAULT_TASK)
    if written_for == task:
        return size
    foreign = set(default_settings(find_task(written_for))) - set(default_settings(find_task(task)))
    model = {name: value for name, value in (size.get("model") or {}).items() if name not in foreign}
    return size | {"model": model}
