"""Running jobs in worker processes that never outlive their parent."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, ProcessPoolExecutor, wait
from contextlib import contextmanager
from itertools import islice
from multiprocessing.connection import Connection
from typing import Any

from hubert_lightning.errors import UserError
from hubert_lightning.system.progress import Progress


def own_cores() -> set[int]:
    """Those that this process may run on."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def usable_cores() -> int:
    return len(own_cores())


def run_jobs(function: Callable[..., None], jobs: Iterable[tuple[Any, ...]], workers: int, progress: Progress) -> None:
    """Call `function(*job)` for each job, drawing only a few jobs ahead."""
    jobs = iter(jobs)
    if workers <= 1:
        for job in jobs:
            function(*job)
            progress.advance()
        return
    with worker_pool(workers) as pool:
        running = {pool.submit(function, *job) for job in islice(jobs, 2 * workers)}
        while running:
            finished, running = wait(running, return_when=FIRST_COMPLETED)
            for future in finished:
                future.result()
                progress.advance()
            running |= {pool.submit(function, *job) for job in islice(jobs, len(finished))}


@contextmanager
def worker_pool(workers: int) -> Iterator[ProcessPoolExecutor]:
    context = multiprocessing.get_context("spawn")  # a fork of a process that has used OpenMP can hang
    lifeline, parent_end = context.Pipe(duplex=False)
    with lifeline, parent_end, ProcessPoolExecutor(workers, context, _follow_parent, (lifeline,)) as pool:
        try:
            yield pool
        except BrokenExecutor:
            raise UserError(
                "A worker process died. If memory ran out, run again with fewer --workers (in a run, "
                "--prepare.workers); "
                'in a script, call this under `if __name__ == "__main__":`.'
            ) from None
        except BaseException:
            parent_end.close()
            raise


def _follow_parent(lifeline: Connection) -> None:
    """The pipe closes when the parent gives up or is killed."""

    def exit_when_closed() -> None:
        lifeline.poll(None)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_when_closed, daemon=True).start()
