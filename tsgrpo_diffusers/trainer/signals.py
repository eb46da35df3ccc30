"""Deferring SIGINT and SIGTERM until the run is saved.

`accelerate launch` kills a single process 5 seconds after either signal, and a step can take longer. So a step that has
not changed any weight yet is interrupted, and a resumed run repeats it exactly.
"""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self


class StepInterrupted(BaseException):
    """Ends a step early. It is not an `Exception`, so that a reward's own error handling does not catch it."""


class DeferredSignals:
    """A context in which a signal only sets `signal_number`.

    Args:
        can_interrupt: Whether `allow_interruption` has an effect.
    """

    def __init__(self, can_interrupt: bool) -> None:
        self.can_interrupt = can_interrupt
        self.signal_number, self._is_interruptible = 0, False

    def __enter__(self) -> Self:
        is_main_thread = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
        self._previous_handlers = {number: signal.signal(number, self._handle_signal) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)

    @contextmanager
    def allow_interruption(self) -> Iterator[None]:
        """Raise `StepInterrupted` within the block as soon as a signal has arrived."""
        self._is_interruptible = self.can_interrupt
        try:
            self._handle_signal(self.signal_number)  # One may have arrived since the last step.
            yield
        finally:
            self._is_interruptible = False

    def _handle_signal(self, number: int, _frame: object = None) -> None:
        self.signal_number = self.signal_number or number
        if self.signal_number and self._is_interruptible:
            self._is_interruptible = False
            raise StepInterrupted


def create_signal_exception(signal_number: int, message: str) -> BaseException:
    """Return the exception that ends the program as the deferred signal would have."""
    return KeyboardInterrupt(message) if signal_number == signal.SIGINT else SystemExit(message)
