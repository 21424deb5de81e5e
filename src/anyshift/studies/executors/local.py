"""Worker processes on this machine, each taking one job after another."""

import itertools
import logging
import multiprocessing
import os
import signal
import threading
from collections import Counter, deque
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from multiprocessing import connection

import torch

from anyshift.core.errors import UserError
from anyshift.encoders.devices import pick_device
from anyshift.studies.executors import EXECUTORS, RETRIES, EndedJobs, Executor, last_line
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
            yield from _run_in_workers(jobs, devices, self.threads)
            return
        for job in jobs:
            log.info(f"Starting {job.label}")
            run_job(job, devices[0], self.threads)
            yield job, None


def _run_in_workers(jobs: Sequence[Job], devices: list[str], threads: int) -> EndedJobs:
    """Give each device a pool of one process, since a process that dies breaks its whole pool."""
    context = multiprocessing.get_context("spawn")  # a fork that has used threads or CUDA may hang
    stop_reader, stop_writer = context.Pipe(duplex=False)
    queue, idle = deque(jobs), list(range(len(devices)))
    busy: dict[Future[None], tuple[Job, int]] = {}
    deaths: Counter[str] = Counter()

    def new_pool() -> ProcessPoolExecutor:
        return ProcessPoolExecutor(1, context, _start_worker, (stop_reader,))

    pools = [new_pool() for _ in devices]
    log.info(f"Running {len(pools)} at a time")
    try:
        while queue or busy:
            while queue and idle:
                job, worker = queue[0], idle[0]
                try:
                    future = pools[worker].submit(_work, job, devices[worker], threads)
                except BrokenProcessPool:
                    pools[worker] = new_pool()
                else:
                    busy[future] = queue.popleft(), idle.pop(0)
                    log.info(f"Starting {job.label}")
            for future in wait(busy, return_when=FIRST_COMPLETED).done:
                job, worker = busy.pop(future)
                idle.append(worker)
                if not isinstance(error := future.exception(), BrokenProcessPool):
                    yield job, last_line(error) if error else None
                elif deaths[job.key] < RETRIES:
                    deaths[job.key] += 1
                    queue.appendleft(job)
                else:
                    yield job, "Its process died. If memory ran out, lower --workers."
    finally:
        stop_writer.close()
        for pool in pools:
            pool.shutdown(cancel_futures=True)


def _work(job: Job, device: str, threads: int) -> None:
    try:
        run_job(job, device, threads)
    except KeyboardInterrupt:  # training has saved its checkpoint, and a new worker can go on
        os._exit(1)


def _start_worker(stop_reader: connection.Connection) -> None:
    """End this worker once the parent closes the pipe or dies. A pool leaves it running."""

    def watch() -> None:
        connection.wait([stop_reader])
        signal.raise_signal(signal.SIGTERM)  # a run that is training saves its checkpoint first
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)  # an orphan would hold its run's lock

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    threading.Thread(target=watch, daemon=True).start()


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _memory() -> int:
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError):  # Windows
        return 2 * WORKER_MEMORY
