"""What the benchmarks share."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any, TypeVar

HUBERT = [sys.executable, "-m", "hubert_lightning"]
OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}

Result = TypeVar("Result")


def timed(function: Callable[..., Result], *arguments: Any, **options: Any) -> tuple[Result, float]:
    start = time.perf_counter()
    return function(*arguments, **options), time.perf_counter() - start


def run(*command: object) -> tuple[str, float, int]:
    """A whole process's output, seconds and peak resident bytes."""
    start = time.perf_counter()
    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, text=True, env=os.environ | OFFLINE
    ) as child:
        output = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode:
        raise RuntimeError(f"exit status {child.returncode} from {command}")
    return output, time.perf_counter() - start, usage.ru_maxrss * 1024


def hubert_json(*arguments: object) -> Any:
    return json.loads(run(*HUBERT, *arguments, "--json")[0])
