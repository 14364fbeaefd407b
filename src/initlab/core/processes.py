"""A pool of worker processes that survives the death of any of them.

A forked process inherits locks and thread pools without their threads, so OpenMP, JAX or CUDA can
deadlock in it. A worker is therefore forked from this process only if `can_fork` allows it. Any
other worker starts from a new interpreter, and loads its function from a `Snapshot`.
"""

import atexit
import gc
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any

from initlab.core.errors import format_error
from initlab.core.snapshot import Snapshot, save_snapshot

# A fork server is a new interpreter that imports torch once for all workers, and runs nothing.
CLEAN_START_METHOD = "forkserver" if sys.platform == "linux" else "spawn"
THREADED_PACKAGES = ("jax", "tensorflow")  # Their native threads start on first use.
WORKER_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
EXIT_TIMEOUT_SECONDS = 60  # For an idle worker's exit handlers, which may flush a user's logger.

SendProgress = Callable[[Any], None]
TaskFunction = Callable[[Any, SendProgress], Any]

_is_loading_snapshot = False


class TransferError(Exception):
    """The task function cannot be sent to a new process."""


@dataclass(frozen=True)
class Progress:
    task: Any
    value: Any


@dataclass(frozen=True)
class Completion:
    task: Any
    result: Any


@dataclass(frozen=True)
class WorkerExit:
    """The worker ended while it ran `task`."""

    task: Any
    exit_code: int | None


@dataclass(eq=False)
class _Worker:
    process: Any
    connection: Any
    task: Any = None  # None while it is idle.


def can_fork() -> bool:
    """Return whether a forked process can safely run initlab's own code on one thread."""
    has_threads = threading.active_count() > 1 or any(p in sys.modules for p in THREADED_PACKAGES)
    return sys.platform == "linux" and not has_threads


def start_fork_server(module_name: str) -> None:
    """Start to import `module_name` in the background. Later calls reuse the same server."""
    if _is_loading_snapshot:
        raise TransferError("importing a module of the user's code starts a comparison")
    if CLEAN_START_METHOD == "forkserver":
        from multiprocessing import forkserver

        forkserver.set_forkserver_preload([module_name])
        with _hide_main_module():
            forkserver.ensure_running()


class ProcessPool:
    """Each worker calls `function(task, send_progress)`. Workers start when they are needed."""

    def __init__(self, function: TaskFunction, max_workers: int, uses_fork: bool) -> None:
        self.max_workers = max_workers
        self.workers: list[_Worker] = []
        self.context: Any = multiprocessing.get_context("fork" if uses_fork else CLEAN_START_METHOD)
        self.function: TaskFunction | Snapshot = function
        self.directory = None
        if not uses_fork:
            self.directory = TemporaryDirectory(prefix="initlab-", ignore_cleanup_errors=True)
            try:
                self.function = save_snapshot(function, Path(self.directory.name, "snapshot"))
            except Exception as error:
                self.close()
                raise TransferError(format_error(error)) from error

    @property
    def running_count(self) -> int:
        return sum(worker.task is not None for worker in self.workers)

    def submit_task(self, task: Any) -> None:
        """Requires `running_count < max_workers`."""
        idle_workers = [worker for worker in self.workers if worker.task is None]
        worker = idle_workers[0] if idle_workers else self._start_worker()
        worker.task = task
        with suppress(OSError):  # `receive_events` reports a worker that has died.
            worker.connection.send(task)

    def receive_events(self) -> list[Progress | Completion | WorkerExit]:
        """Wait for at least one running worker. An exception in a worker is raised here."""
        running_workers = [worker for worker in self.workers if worker.task is not None]
        ready = wait([x for w in running_workers for x in (w.connection, w.process.sentinel)])
        return [
            self._receive_event(worker)
            for worker in running_workers
            if worker.connection in ready or worker.process.sentinel in ready
        ]

    def map_tasks(self, tasks: list[Any]) -> None:
        """Run all `tasks` for their side effects."""
        pending_tasks = list(tasks)
        while pending_tasks or self.running_count:
            while pending_tasks and self.running_count < self.max_workers:
                self.submit_task(pending_tasks.pop(0))
            for event in self.receive_events():
                if isinstance(event, WorkerExit):
                    raise ChildProcessError(f"a worker ended with exit code {event.exit_code}")

    def close(self) -> None:
        for worker in self.workers:
            if worker.task is None and isinstance(self.function, Snapshot):
                with suppress(OSError):
                    worker.connection.send(None)
            else:
                worker.process.kill()
        for worker in list(self.workers):
            worker.process.join(EXIT_TIMEOUT_SECONDS)
            self._remove_worker(worker)
        if self.directory:
            self.directory.cleanup()

    def _start_worker(self) -> _Worker:
        connection, worker_connection = self.context.Pipe()
        start_method = multiprocessing.get_start_method(allow_none=True)
        arguments = (self.function, worker_connection, dict(os.environ), start_method)
        process = self.context.Process(target=_serve_tasks, args=arguments)
        with worker_connection, _hide_main_module(isinstance(self.function, Snapshot)):
            process.start()
        self.workers.append(_Worker(process, connection))
        return self.workers[-1]

    def _receive_event(self, worker: _Worker) -> Progress | Completion | WorkerExit:
        task, kind = worker.task, "exit"
        value: Any = None
        with suppress(EOFError, OSError):
            if worker.connection.poll():
                kind, value = worker.connection.recv()
        if kind == "exit":
            self._remove_worker(worker)
            return WorkerExit(task, worker.process.exitcode)
        if kind == "error":
            raise value
        if kind == "progress":
            return Progress(task, value)
        worker.task = None
        return Completion(task, value)

    def _remove_worker(self, worker: _Worker) -> None:
        worker.process.kill()
        worker.process.join()
        worker.connection.close()
        self.workers.remove(worker)


@contextmanager
def _hide_main_module(is_enabled: bool = True) -> Iterator[None]:
    """Keep multiprocessing from running the user's script again, or fixing its start method."""
    main_module = sys.modules["__main__"]
    start_method = multiprocessing.get_start_method(allow_none=True)
    try:
        if is_enabled:
            sys.modules["__main__"] = ModuleType("__main__")
        yield
    finally:
        sys.modules["__main__"] = main_module
        multiprocessing.set_start_method(start_method, force=True)


def _serve_tasks(
    function: TaskFunction | Snapshot,
    connection: Any,
    environment: dict[str, str],
    start_method: str | None,
) -> None:
    gc.freeze()  # A garbage collection would trigger copy-on-write for the inherited objects.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.environ.clear()
    os.environ.update(environment | WORKER_ENVIRONMENT)
    multiprocessing.set_start_method(start_method, force=True)  # For the user's DataLoaders.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        if isinstance(function, Snapshot):
            function = _load_function(function)
        while (task := connection.recv()) is not None:
            result = function(task, lambda value: connection.send(("progress", value)))
            connection.send(("result", result))
        atexit._run_exitfuncs()  # Before Python 3.13, multiprocessing does not call them.
    except BaseException as error:
        error.add_note(traceback.format_exc())
        with suppress(OSError):
            connection.send(("error", error))


def _load_function(snapshot: Snapshot) -> TaskFunction:
    global _is_loading_snapshot
    _is_loading_snapshot = True
    try:
        return snapshot.load_object()
    except (Exception, SystemExit) as error:
        raise TransferError(format_error(error)) from None
    finally:
        _is_loading_snapshot = False


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)
