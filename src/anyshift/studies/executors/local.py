"""Worker processes on this machine, each taking one job after another."""

import itertools
import logging
import multiprocessing
import os
import threading
from collections import Counter, deque
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any

import torch

from anyshift.core.errors import UserError
from anyshift.encoders.devices import pick_device
from anyshift.studies.executors import EXECUTORS, RETRIES, EndedJobs, Executor
from anyshift.studies.jobs import Job, run_job

log = logging.getLogger(__name__)

WORKER_MEMORY = 4 * 2**30


@EXECUTORS.register
class Local(Executor):
    name = "local"

    def check(self) -> None:
        pick_device(self.device)
        if self.options:
            raise UserError("The local executor has no options. Add --executor ray or slurm.")

    def devices(self) -> list[str]:
        """List a device for each worker: one a GPU, or as many as cores and memory allow."""
        device = pick_device(self.device)
        names, count = [str(device)], 1
        if device.type == "cuda" and ":" not in self.device:
            count = torch.cuda.device_count()
            names = [f"cuda:{index}" for index in range(count)]
        elif device.type == "cpu":
            count = max(1, min(_cores() // self.threads, _memory() // WORKER_MEMORY))
        return list(itertools.islice(itertools.cycle(names), self.workers or count))

    def run(self, jobs: Sequence[Job]) -> EndedJobs:
        devices = self.devices()[: len(jobs)]
        if len(devices) > 1:
            yield from _run_in_workers(jobs, [_Worker(name, self.threads) for name in devices])
            return
        for job in jobs:
            log.info(f"Starting {job.label}")
            run_job(job, devices[0], self.threads)
            yield job, None


class _Worker:
    def __init__(self, device: str, threads: int) -> None:
        self.arguments = device, threads
        self.process: Any = None

    def give(self, job: Job) -> None:
        if self.process is None:
            # A forked copy of a process that has used threads or CUDA may hang.
            context = multiprocessing.get_context("spawn")
            self.pipe, theirs = context.Pipe()
            self.process = context.Process(target=_serve, args=(theirs, *self.arguments))
            self.process.start()
            theirs.close()
        self.job = job
        with suppress(OSError):  # `outcome` finds that it has died
            self.pipe.send(job)

    def outcome(self) -> str | None:
        try:
            return self.pipe.recv()
        except (EOFError, OSError):
            self.process.join()
            code, self.process = self.process.exitcode, None
            return f"Its process died with exit code {code}. If memory ran out, lower --workers."

    def stop(self) -> None:
        if self.process is not None:
            self.pipe.close()
            self.process.terminate()  # a run that is training saves its checkpoint first


def _run_in_workers(jobs: Sequence[Job], workers: list[_Worker]) -> EndedJobs:
    queue, idle = deque(jobs), list(workers)
    busy: dict[Any, _Worker] = {}
    deaths: Counter[str] = Counter()
    log.info(f"Running {len(workers)} at a time")
    try:
        while queue or busy:
            while queue and idle:
                worker = idle.pop(0)
                worker.give(queue.popleft())
                busy[worker.pipe] = worker
                log.info(f"Starting {worker.job.label}")
            for pipe in wait(list(busy)):
                idle.append(worker := busy.pop(pipe))
                job, cause = worker.job, worker.outcome()
                if cause and deaths[job.key] < RETRIES:
                    deaths[job.key] += 1
                    queue.appendleft(job)
                else:
                    yield job, cause
    finally:
        for worker in workers:
            worker.stop()
        for worker in workers:
            if worker.process is not None:
                worker.process.join()


def _serve(pipe: Connection, device: str, threads: int) -> None:
    threading.Thread(target=_die_with_parent, daemon=True).start()
    with suppress(KeyboardInterrupt, EOFError, ConnectionError):
        while True:
            run_job(pipe.recv(), device, threads)
            pipe.send(None)


def _die_with_parent() -> None:
    """Exit when the parent does, as an orphan would hold its run's lock and go on training."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _memory() -> int:
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError):  # Windows
        return 2 * WORKER_MEMORY
