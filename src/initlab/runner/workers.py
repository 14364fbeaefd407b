"""Run blocks of trials on the device.

On a CPU each core has a worker process. torch's threads gain little on such small products, and
Python threads would contend for the GIL.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from itertools import zip_longest
from typing import Any

import torch

from initlab.backends.context import DeviceContext
from initlab.backends.device import select_device, use_single_thread
from initlab.backends.global_state import capture_torch_state, restore_torch_state
from initlab.core import processes, resources
from initlab.core.processes import Completion, ProcessPool, TransferError, WorkerExit
from initlab.core.results import Failure, FailureKind, TrialResult
from initlab.core.specs import CellSpec
from initlab.runner import user_code
from initlab.runner.blocks import Block, build_blocks
from initlab.runner.trials import TrialId, TrialRunner

WORKER_BASE_BYTES = 768 * 2**20  # Its cached batches, and the interpreter's private memory.
BYTES_PER_ELEMENT = 16  # A float32 value, its gradient and two moments.
MAX_KILLS = 3

TrialOutcomes = Iterator[tuple[TrialId, TrialResult | Failure]]


class BlockFunction:
    """What a worker process runs. When it is unpickled, it checks the user's code."""

    def __init__(self, runner: TrialRunner) -> None:
        self.runner = runner
        self.thread_limit: Any = None

    def __call__(self, block: Block, send_progress: processes.SendProgress) -> Any:
        if self.thread_limit is None:  # It lasts until the worker ends.
            self.thread_limit = use_single_thread()
            self.thread_limit.__enter__()
        self.runner.report_progress = send_progress
        return self.runner.run_trials(block)

    def __reduce__(self) -> tuple[Any, ...]:
        cells = list(self.runner.cells_by_key.values())
        state_hash = user_code.hash_reachable_state([cell.config for cell in cells])
        return _restore_block_function, (cells, state_hash, capture_torch_state())


def _restore_block_function(cells: list[CellSpec], state_hash: str, state: Any) -> BlockFunction:
    """A module that was edited, or whose globals were changed, is imported with other values."""
    restore_torch_state(state)
    if user_code.hash_reachable_state([cell.config for cell in cells]) != state_hash:
        raise TransferError("your code has other values when it is imported again")
    return BlockFunction(TrialRunner(cells, DeviceContext(torch.device("cpu"))))


class WorkerPool:
    """With one worker, `runner` trains in the current process."""

    def __init__(
        self,
        runner: TrialRunner,
        device_description: str,
        worker_count: int,
        log_warning: Callable[[str], None],
    ) -> None:
        self.runner = runner
        self.device_description = device_description
        self.worker_count = worker_count
        self.log_warning = log_warning
        self.process_pool: ProcessPool | None = None
        self.kill_counts: Counter[tuple[TrialId, ...]] = Counter()
        self.failures: dict[str, Failure] = {}  # By cell key.

    def run_trials(
        self, trial_ids: Sequence[TrialId], show_progress: Callable[[float], None]
    ) -> TrialOutcomes:
        """Yield each trial with its outcome when its block finishes.

        `show_progress` receives the sum of the completed fractions of the running trials.
        """
        pending_ids = dict.fromkeys(trial_ids)
        if self.worker_count > 1:
            try:
                for trial_id, outcome in self._run_in_workers(trial_ids, show_progress):
                    del pending_ids[trial_id]
                    yield trial_id, outcome
            except TransferError as error:
                self.close()
                self.worker_count = 1
                reason = str(error).removeprefix("TransferError: ").partition("\n")[0]
                self.log_warning(f"Training in one process, not in workers: {reason}")

        self.runner.report_progress = show_progress
        blocks = build_blocks(self.runner, list(pending_ids), worker_count=1)
        for block, next_block in zip_longest(blocks, blocks[1:]):
            if next_block:
                self.runner.prefetch_trials(next_block)
            backend = self.runner.get_backend(self.runner.cells_by_key[block[0].cell_key])
            with use_single_thread() if backend.uses_single_thread else nullcontext():
                outcomes = self.runner.run_trials(block)
            yield from zip(block, outcomes, strict=True)

    def close(self) -> None:
        if self.process_pool:
            self.process_pool.close()
            self.process_pool = None

    def _run_in_workers(
        self, trial_ids: Sequence[TrialId], show_progress: Callable[[float], None]
    ) -> TrialOutcomes:
        pool = self._get_process_pool()
        blocks = deque(build_blocks(self.runner, trial_ids, self.worker_count))
        fractions: dict[TrialId, float] = {}  # By the first trial of each running block.
        while blocks or pool.running_count:
            while blocks and pool.running_count < pool.max_workers:
                block = blocks.popleft()
                yield from ((x, self.failures[x.cell_key]) for x in block if self._has_failed(x))
                if block := [x for x in block if not self._has_failed(x)]:
                    pool.submit_task(block)
            for event in pool.receive_events() if pool.running_count else []:
                fractions.pop(event.task[0], None)
                if isinstance(event, Completion):
                    yield from zip(event.task, event.result, strict=True)
                elif isinstance(event, WorkerExit):
                    # Retry it last, when a temporary shortage of memory may be over.
                    blocks += self._handle_exit(event, pool)
                else:
                    fractions[event.task[0]] = event.value
                    show_progress(sum(fractions.values()))

    def _get_process_pool(self) -> ProcessPool:
        if self.process_pool is None:
            configs = [cell.config for cell in self.runner.cells_by_key.values()]
            if any(map(user_code.has_user_code, configs)) and user_code.has_active_wandb_run():
                raise TransferError("your own W&B run is active")
            # Lightning initialises CUDA if it is available, which fails in a forked process.
            uses_fork = user_code.can_fork_workers(configs) and not torch.cuda.is_available()
            if not uses_fork:
                processes.start_fork_server(user_code.PRELOAD_MODULE)
            function = BlockFunction(self.runner)
            self.process_pool = ProcessPool(function, self.worker_count, uses_fork)
        return self.process_pool

    def _has_failed(self, trial_id: TrialId) -> bool:
        return trial_id.cell_key in self.failures

    def _handle_exit(self, event: WorkerExit, pool: ProcessPool) -> list[Block]:
        """Return the blocks to retry. A block is halved only after MAX_KILLS attempts."""
        block: Block = event.task
        self.kill_counts[tuple(block)] += 1
        if self.kill_counts[tuple(block)] < MAX_KILLS:
            return [block]
        pool.max_workers = max(1, pool.max_workers - 1)  # It may fit beside fewer other workers.
        if len(block) > 1:
            return [block[: len(block) // 2], block[len(block) // 2 :]]
        message = f"its worker was killed repeatedly (exit code {event.exit_code})"
        message += ", most likely for lack of memory"
        self.failures[block[0].cell_key] = Failure(FailureKind.WORKER, message)
        return [block]  # It is now reported as failed, and is not run again.


@contextmanager
def start_worker_pool(
    cells: Sequence[CellSpec], max_workers: int, log_warning: Callable[[str], None]
) -> Iterator[WorkerPool]:
    """Yield a pool that can run any trial of `cells`."""
    selected_device = select_device(cells[0].config.trainer.accelerator)
    runner = TrialRunner(cells, DeviceContext(selected_device.device, log_warning))
    worker_count = 1
    if selected_device.device.type == "cpu":
        element_count = max(cell.element_count for cell in cells)
        worker_bytes = WORKER_BASE_BYTES + BYTES_PER_ELEMENT * element_count
        memory_limit = max(1, resources.get_memory_limit() // worker_bytes)
        worker_count = min(resources.get_worker_count(), memory_limit, max_workers)
    pool = WorkerPool(runner, selected_device.description, worker_count, log_warning)
    with closing(pool):
        yield pool
