"""The worker processes of `check`, `bench` and `tune`."""

import contextlib
import multiprocessing
import os
import time
from unittest import mock

import pytest
import torch

from triton_pool.bench.common import workers

CPU = torch.device("cpu")


def run_task(task):
    if task == "crash":
        os._exit(1)
    if task == "gpu_fault":
        workers.is_device_usable = lambda device: False
    if task == "hang":
        time.sleep(600)
    if task == "raise":
        raise ValueError("from the worker")
    return os.getpid()


@pytest.fixture
def make_pool(monkeypatch):
    """Creates pools that fork their workers, which saves importing PyTorch again."""
    context = multiprocessing.get_context("fork")
    monkeypatch.setattr(multiprocessing, "get_context", lambda method: context)
    with contextlib.ExitStack() as stack:
        yield lambda jobs, **options: stack.enter_context(
            contextlib.closing(workers.WorkerPool(CPU, jobs, **options))
        )


def test_only_the_task_that_crashes_its_worker_has_no_result(make_pool):
    pids = dict(make_pool(2).run_tasks(run_task, ["a", "crash", "b", "c"]))
    assert pids.keys() == {"a", "crash", "b", "c"}
    assert [task for task, pid in pids.items() if not pid] == ["crash"]


def test_workers_are_not_restarted_after_max_crashes(make_pool):
    pool = make_pool(1)
    with mock.patch.object(pool, "_start_worker", wraps=pool._start_worker) as start_worker:
        assert list(pool.run_tasks(run_task, ["crash"] * 100)) == [("crash", None)] * 100
    assert start_worker.call_count == workers.MAX_CRASHES


def test_worker_is_replaced_after_a_gpu_fault(make_pool):
    pids = dict(make_pool(1).run_tasks(run_task, ["a", "gpu_fault", "b"]))
    assert pids["a"] == pids["gpu_fault"]
    assert pids["b"] not in (pids["a"], None)


def test_one_task_each_starts_a_process_per_task(make_pool):
    assert len({pid for _, pid in make_pool(1, one_task_each=True).run_tasks(run_task, "abc") if pid}) == 3


def test_hung_worker_is_killed_after_the_idle_timeout(make_pool):
    other_processes = multiprocessing.active_children()
    assert list(make_pool(1).run_tasks(run_task, ["hang", "a"], idle_timeout=0.1)) == []
    assert set(multiprocessing.active_children()) <= set(other_processes)


def test_exception_propagates_to_the_caller(make_pool):
    with pytest.raises(ValueError, match="from the worker"):
        list(make_pool(1).run_tasks(run_task, ["raise"]))


@pytest.mark.parametrize(
    ("core_count", "free_gigabytes", "expected"), [(16, 78, 16), (64, 78, 16), (16, 4, 2), (2, 0, 1)]
)
def test_default_jobs_are_limited_by_cores_and_gpu_memory(core_count, free_gigabytes, expected, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(core_count))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free_gigabytes * 1e9, 80e9))
    assert workers.get_default_jobs(torch.device("cuda"), workers.CHECK_WORKER_BYTES) == expected
