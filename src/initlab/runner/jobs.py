"""The unit of work that a sweep submits, and the interface that runs it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from initlab.core.results import Failure
from initlab.core.specs import CellSpec
from initlab.storage.record import Record

JobOutcome = Record | Failure


@dataclass(frozen=True, eq=False)
class Job:
    """Some trials of one cell."""

    cell: CellSpec
    trial_indices: Sequence[int]
    command: str = ""
    rounds_left: int | None = None  # Under `networks=auto`, including this round.
    round_size: int | None = None  # The cell's size after the round, if that has several jobs.


class Executor(Protocol):
    def run_jobs(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, JobOutcome]]:
        """Yield each job with its outcome, in order of completion."""
