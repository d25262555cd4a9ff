"""Runs calls that can block on threads other than the scan loop's."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, Full, Queue, SimpleQueue
from typing import Any, TypeVar

from .control.array_backend import Array
from .control.controller import ControllerStep
from .safety.supervisor import PolicyTimeoutError

Result = TypeVar("Result")
POLICY_ON_TIME, POLICY_LATE, POLICY_RAISED = range(3)


class Worker:
    """Runs one job at a time with a timeout. A late result is discarded, and jobs never queue."""

    def __init__(self, name: str) -> None:
        self._jobs: SimpleQueue[Callable[[], Any] | None] = SimpleQueue()
        self._results: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()
        self._has_pending_result = False
        # A blocked daemon thread, unlike a pool's thread, does not prevent the process from exiting.
        threading.Thread(target=self._process_jobs, name=name, daemon=True).start()

    def run_job(self, job: Callable[[], Result], timeout_s: float) -> Result:
        try:
            if self._has_pending_result:
                self._results.get_nowait()
            self._has_pending_result = True
            self._jobs.put(job)
            result, error = self._results.get(timeout=timeout_s)
        except Empty:
            raise TimeoutError("timed out") from None
        self._has_pending_result = False
        if error:
            raise error
        return result  # type: ignore[no-any-return]

    def close(self) -> None:
        self._jobs.put(None)

    def _process_jobs(self) -> None:
        while job := self._jobs.get():
            try:
                self._results.put((job(), None))
            except Exception as error:
                self._results.put((None, error))


class TimedPolicy:
    """A `ControllerStep` that raises `PolicyTimeoutError` at its deadline and records each call's outcome.

    A thread switch costs more than most policy steps, so a policy whose `always_returns` is true runs on the
    caller's thread for as long as it meets the deadline.
    """

    def __init__(self, policy: ControllerStep, timeout_s: float | None) -> None:
        self.policy, self.timeout_s = policy, timeout_s
        self.memory_size = policy.memory_size
        self.outcome, self.error = POLICY_ON_TIME, ""
        self._worker = Worker("policy")
        self._always_returns, self._runs_inline = getattr(policy, "always_returns", False), False

    def __call__(
        self, measured: Array, setpoint: Array, applied: Array, authority: Array, memory: Array
    ) -> tuple[Array, Array, Array]:
        inputs = measured, setpoint, applied, authority, memory
        self.outcome = POLICY_ON_TIME
        try:
            if self.timeout_s is None:
                return self.policy(*inputs)
            start_s, runs_inline, self._runs_inline = time.perf_counter(), self._runs_inline, False
            if runs_inline:
                outputs = self.policy(*inputs)
            else:
                outputs = self._worker.run_job(lambda: self.policy(*inputs), self.timeout_s)
            elapsed_s = time.perf_counter() - start_s
            if runs_inline and elapsed_s > self.timeout_s:
                raise PolicyTimeoutError
            self._runs_inline = self._always_returns and elapsed_s < self.timeout_s
            return outputs
        except (TimeoutError, PolicyTimeoutError):
            self.outcome = POLICY_LATE
            raise PolicyTimeoutError from None
        except Exception as error:
            self.outcome, self.error = POLICY_RAISED, str(error)
            raise

    def close(self) -> None:
        self._worker.close()


class MessageForwarder:
    """Calls `listener` on its own thread, so that a blocked terminal drops messages and delays no cycle."""

    def __init__(self, listener: Callable[[str], None]) -> None:
        self._listener = listener
        self._messages: Queue[str] = Queue(1000)
        self._thread = threading.Thread(target=self._forward_messages, name="announcer", daemon=True)
        self._thread.start()

    def __call__(self, message: str) -> None:
        with suppress(Full):
            self._messages.put_nowait(message)

    def close(self) -> None:
        self("")
        self._thread.join(2.0)

    def _forward_messages(self) -> None:
        while message := self._messages.get():
            with suppress(OSError):  # The terminal has hung up.
                self._listener(message)
