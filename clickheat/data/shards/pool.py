"""Run tasks on local threads or on the workers of a Dask cluster."""

import pickle
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import lru_cache, partial
from importlib.metadata import version
from typing import Any

from clickheat.core.errors import ClickheatError

# Each task is itself multithreaded. A second task uses the cores that the first leaves idle; a third only adds memory.
LOCAL_THREAD_COUNT = 2
PENDING_TASKS_PER_DASK_THREAD = 3
TIMEOUT_SECONDS = 20


class TaskPool:
    """Runs tasks on `executor`, and submits at most `max_pending` tasks ahead of the result that is awaited."""

    def __init__(self, executor: Any, max_pending: int) -> None:
        self.executor = executor
        self.max_pending = max_pending

    def map[T](self, function: Callable[[Any], T], tasks: Iterable[Any], max_pending: int | None = None) -> Iterator[T]:
        """Yield `function(task)` for each of `tasks`, in order.

        `tasks` is consumed lazily, so tasks and results may be large. `max_pending` can lower the limit of the pool.
        """
        max_pending = min(self.max_pending, max_pending or self.max_pending)
        submit_task = self._make_submitter(function)
        futures = deque[Any]()
        for task in tasks:
            futures.append(submit_task(task))
            if len(futures) > max_pending:
                yield self._wait_for_result(futures.popleft())
        while futures:
            yield self._wait_for_result(futures.popleft())

    def _make_submitter(self, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Return a callable that submits `function(task)` and returns its future."""
        return partial(self.executor.submit, function)

    def _wait_for_result(self, future: Any) -> Any:
        return future.result()


class DaskTaskPool(TaskPool):
    """Runs tasks on the workers that the Dask `client` is connected to."""

    def __init__(self, client: Any) -> None:
        thread_count = sum(client.nthreads().values())
        super().__init__(client, PENDING_TASKS_PER_DASK_THREAD * thread_count)
        self.pending_futures: set[Any] = set()

    def _make_submitter(self, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        import cloudpickle

        # `function` may contain a model, so it is sent only once. As a task, it survives the loss of any worker.
        function_future = self._submit_call(bytes, cloudpickle.dumps(function))

        def submit_task(task: Any) -> Any:
            future = self._submit_call(_run_pickled_task, function_future, cloudpickle.dumps(task))
            self.pending_futures.add(future)
            return future

        return submit_task

    def _submit_call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with warnings.catch_warnings(action="ignore"):  # Dask warns about large tasks
            return self.executor.submit(function, *arguments, pure=False)

    def _wait_for_result(self, future: Any) -> Any:
        from distributed import KilledWorker

        try:
            result = future.result()
        except KilledWorker:
            raise ClickheatError(
                "Every Dask worker that processed one of the shards was killed, probably for lack of memory. "
                "Allow 2 GiB per worker thread."
            ) from None
        except CancelledError:
            raise ClickheatError(
                "The connection to --scheduler was lost. Restart the scheduler and run the command again."
            ) from None
        self.pending_futures.discard(future)
        return result


@lru_cache(maxsize=1)
def _unpickle_function(pickled_function: bytes) -> Callable[[Any], Any]:
    """Unpickle a function once per worker, so that its tasks share one run and one ONNX session."""
    return pickle.loads(pickled_function)


def _run_pickled_task(pickled_function: bytes, pickled_task: bytes) -> Any:
    function = _unpickle_function(pickled_function)
    return function(pickle.loads(pickled_task))


def open_pool(scheduler: str | None) -> AbstractContextManager[TaskPool]:
    """Open a pool on the Dask scheduler at the address `scheduler`, or on local threads if it is None.

    On exit, the pool waits for its running tasks, because they may still be writing temporary files.
    """
    return _open_thread_pool() if scheduler is None else _open_dask_pool(scheduler)


@contextmanager
def _open_thread_pool() -> Iterator[TaskPool]:
    executor = ThreadPoolExecutor(LOCAL_THREAD_COUNT)
    try:
        yield TaskPool(executor, LOCAL_THREAD_COUNT)
    finally:
        executor.shutdown(cancel_futures=True)


@contextmanager
def _open_dask_pool(scheduler: str) -> Iterator[TaskPool]:
    try:
        import distributed
    except ImportError:
        raise ClickheatError("--scheduler requires Dask. In the repository, run: pip install '.[dask]'") from None
    try:
        client = distributed.Client(scheduler, timeout=TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ClickheatError(
            f"Cannot connect to a Dask scheduler at {scheduler} ({error}). Check the address in --scheduler."
        ) from None
    with client:
        _check_workers(client, scheduler)
        pool = DaskTaskPool(client)
        try:
            yield pool
        finally:
            with suppress(Exception):
                distributed.wait(list(pool.pending_futures), timeout=TIMEOUT_SECONDS)


def _check_workers(client: Any, scheduler: str) -> None:
    """Raise `ClickheatError` if `scheduler` has no workers, or if their package versions differ from the local ones."""
    try:
        client.wait_for_workers(1, timeout=TIMEOUT_SECONDS)
    except TimeoutError:
        raise ClickheatError(
            f"The Dask scheduler at {scheduler} has no workers. Start them with `dask worker {scheduler}`."
        ) from None
    for package in ("clickheat", "polars"):  # another version of Polars may hash a user id to a different shard
        local_version = version(package)
        for worker, worker_version in client.run(version, package, on_error="return").items():
            if worker_version != local_version:
                raise ClickheatError(
                    f"The Dask worker {worker} does not have {package} {local_version}. "
                    "Install that version on every worker."
                )
