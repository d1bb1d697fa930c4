"""Noting a request to stop, to act on it at a safe moment."""

import signal
import threading
from collections.abc import Iterable

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)

received_signals: set[int] = set()


def record_signals(numbers: Iterable[signal.Signals]) -> None:
    if threading.current_thread() is threading.main_thread():
        for number in numbers:
            signal.signal(number, _record)


def _record(number: int, _frame: object) -> None:
    if number == signal.SIGINT and number in received_signals:  # a second Ctrl-C does not wait for the save
        raise KeyboardInterrupt
    received_signals.add(number)
