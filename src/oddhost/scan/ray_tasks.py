"""Scheduling of jobs as Ray tasks. Tasks are stateless, so Ray can retry one whose worker or node dies."""

from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, TypeVar

import ray

from oddhost.core.errors import OddhostError

T = TypeVar("T")
RayJob = Generator[Callable[[], Any], Any, T]
"""A generator that yields functions to run on a worker, one at a time, and is sent the return value of each."""

_MAX_RETRIES = 5
_MAX_PENDING_JOBS_PER_WORKER = 4
_THREAD_COUNT_VARIABLES = ("POLARS_MAX_THREADS", "NUMBA_NUM_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS")


@ray.remote(num_cpus=1, max_retries=_MAX_RETRIES, runtime_env={"env_vars": dict.fromkeys(_THREAD_COUNT_VARIABLES, "1")})
def scan_task(function: Callable[[], Any]) -> Any:
    """Call `function` on a worker. A user error is returned, because Ray would wrap a raised one in a traceback."""
    try:
        return function()
    except (OddhostError, OSError) as error:
        return error


def count_cluster_cpus() -> int:
    """Return the number of CPUs in the connected cluster. Raises OddhostError if it has none."""
    if cpu_count := int(ray.cluster_resources().get("CPU", 0)):
        return cpu_count
    raise OddhostError("--ray: the cluster has no CPUs; add a node, or pass --workers to wait for one")


def run_jobs(jobs: Iterable[RayJob[T]], worker_count: int) -> Iterator[T]:
    """Run at most `worker_count` tasks at a time, and yield the results of `jobs` in their order.

    The error of a failed job is raised in its turn, so the first error does not depend on timing.
    """
    queued_jobs, started_count, yielded_count = iter(jobs), 0, 0
    running: dict[Any, tuple[int, RayJob[T]]] = {}
    finished: dict[int, Any] = {}

    def resume_job(index: int, job: RayJob[T], task_result: Any) -> None:
        if isinstance(task_result, Exception):
            finished[index] = task_result
            return
        try:
            running[scan_task.remote(job.send(task_result))] = index, job
        except StopIteration as stop:
            finished[index] = stop.value

    while True:
        while (
            len(running) < worker_count
            and started_count - yielded_count < _MAX_PENDING_JOBS_PER_WORKER * worker_count
            and (job := next(queued_jobs, None))
        ):
            resume_job(started_count, job, None)
            started_count += 1
        if yielded_count in finished:
            if isinstance(result := finished.pop(yielded_count), Exception):
                raise result
            yielded_count += 1
            yield result
        elif not running:
            return
        else:
            for object_ref in ray.wait(list(running), timeout=1)[0]:
                resume_job(*running.pop(object_ref), _get_task_result(object_ref))


def _get_task_result(object_ref: Any) -> Any:
    try:
        return ray.get(object_ref)
    except ray.exceptions.RayError as error:
        lines = str(error).strip().splitlines()
        cause = lines[-1] if isinstance(error, ray.exceptions.RayTaskError) else lines[0]
        return OddhostError(f"--ray: a worker failed ({cause})")
