"""A pool of worker processes, which compile in parallel and isolate GPU faults from the main process."""

import contextlib
import math
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any

import torch

from triton_pool.testing.instrumentation import is_device_usable

MAX_JOBS = 16
# Workers that crash at startup must not be restarted for every task.
MAX_CRASHES = 3
# GPU memory of one worker.
CHECK_WORKER_BYTES = 1.5e9  # The CUDA context and libraries. The tensors of a check are tiny.
BENCH_WORKER_BYTES = 5e9  # The eager reference on the largest shapes.


def get_default_jobs(device: torch.device, bytes_per_worker: float = BENCH_WORKER_BYTES) -> int:
    """Return the worker count that the CPU cores and the free GPU memory allow, or 0 without a GPU."""
    if device.type != "cuda":
        return 0
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    free_bytes, _ = torch.cuda.mem_get_info(device)
    return max(1, min(core_count, MAX_JOBS, int(free_bytes / bytes_per_worker)))


class WorkerPool:
    """Up to `jobs` processes, reused until `close` because starting one takes seconds.

    With `jobs=0`, tasks run in the calling process. With `one_task_each`, every task gets a new process.
    """

    def __init__(self, device: torch.device, jobs: int, *, one_task_each: bool = False) -> None:
        self.device = device
        self.jobs = jobs
        self.one_task_each = one_task_each
        self._processes: dict[Connection, Any] = {}

    def run_tasks[Task, Result](
        self,
        function: Callable[[Task], Result],
        tasks: Sequence[Task],
        deadline: float = math.inf,
        idle_timeout: float = math.inf,
    ) -> Iterator[tuple[Task, Result | None]]:
        """Yield each task with its result, in order of completion.

        The result is `None` if the worker crashed or had no usable GPU. Iteration stops early at `deadline`,
        a `time.monotonic()` value, or after `idle_timeout` seconds without a result. No worker is busy
        afterwards, so none can disturb a timing.
        """
        if not self.jobs:
            for task in tasks:
                yield task, function(task) if is_device_usable(self.device) else None
            return
        pending = list(tasks)
        running: dict[Any, Task] = {}  # By the worker's connection.
        crash_count = 0
        while running or (pending and crash_count < MAX_CRASHES):
            while pending and crash_count < MAX_CRASHES and len(running) < self.jobs:
                idle = [connection for connection in self._processes if connection not in running]
                connection = idle[0] if idle else self._start_worker()
                running[connection] = pending.pop(0)
                with contextlib.suppress(OSError):  # A crash is detected when the result is read.
                    connection.send((function, running[connection]))
            timeout = max(0, min(idle_timeout, deadline - time.monotonic()))
            ready = wait(list(running), None if timeout == math.inf else timeout)
            if not ready:
                self.close()
                return
            result = self._receive_result(ready[0])
            if result is None:
                crash_count += 1
            yield running.pop(ready[0]), result
        for task in pending:
            yield task, None

    def close(self) -> None:
        for connection in list(self._processes):
            self._stop_worker(connection)

    def _start_worker(self) -> Any:
        context = multiprocessing.get_context("spawn")  # CUDA cannot be used after a fork.
        parent_connection, child_connection = context.Pipe()
        with child_connection:
            process = context.Process(target=_serve_tasks, args=(child_connection, self.device), daemon=True)
            process.start()
        self._processes[parent_connection] = process
        return parent_connection

    def _receive_result(self, connection: Any) -> Any:
        try:
            result, is_reusable = connection.recv()
        except (EOFError, OSError):
            result, is_reusable = None, False
        if self.one_task_each or not is_reusable:
            self._stop_worker(connection)
        if isinstance(result, Exception):
            raise result
        return result

    def _stop_worker(self, connection: Connection) -> None:
        process = self._processes.pop(connection)
        process.kill()
        process.join()
        connection.close()


def _serve_tasks(connection: Connection, device: torch.device) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # On Ctrl-C, the parent stops its workers.
    torch.set_num_threads(1)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with contextlib.suppress(EOFError):
        while True:
            function, task = connection.recv()
            try:
                result = function(task) if is_device_usable(device) else None
            except Exception as error:
                error.add_note(traceback.format_exc())
                result = error
            sys.stdout.flush()  # Buffered output of a user's kernel would be lost when the worker is killed.
            connection.send((result, is_device_usable(device)))


def _exit_with_parent() -> None:
    """A killed command must leave no workers that hold GPU memory."""
    parent: Any = multiprocessing.parent_process()
    parent.join()
    os._exit(1)
