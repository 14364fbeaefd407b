"""Progress reporting for a sweep."""

import sys
from threading import RLock

from tqdm import tqdm

from initlab.core.text import escape_control_characters


class ProgressBar(tqdm):
    monitor_interval = 0  # tqdm's monitor thread would outlive the sweep.


ProgressBar.set_lock(RLock())  # The default is a semaphore, which leaks if the process is killed.


class ProgressReporter:
    """Shows a progress bar and discards messages. The command line overrides `log_info`."""

    freezes_imports = False  # See `pause_garbage_collection`.

    def __init__(self, disable_bar: bool = False) -> None:
        """The bar is shown only in a terminal or a notebook, and never in a pipe or a log."""
        is_notebook = type(sys.stderr).__module__.startswith("ipykernel")
        self.disable_bar = disable_bar or (False if is_notebook else None)
        self.bar: ProgressBar | None = None
        self.completed_count = 0

    def log_info(self, message: str) -> None:
        pass

    def log_warning(self, message: str) -> None:
        """Unlike `log_info`, this is shown by the Python API too."""
        ProgressBar.write(escape_control_characters(message), sys.stderr)

    def add_total(self, count: int) -> None:
        if self.bar is None:
            self.bar = ProgressBar(
                total=0, unit=" networks", smoothing=0, leave=False, disable=self.disable_bar
            )
        self.bar.total += count
        self.bar.refresh()

    def add_completed(self, count: int) -> None:
        self.completed_count += count
        if self.bar is not None:
            self.bar.update(max(0, self.completed_count - self.bar.n))

    def show_running_progress(self, fraction_sum: float) -> None:
        if self.bar is not None and self.completed_count + fraction_sum > self.bar.n + 0.05:
            self.bar.n = min(round(self.completed_count + fraction_sum, 1), self.bar.total)
            self.bar.refresh()

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()

    def format_command(self, study_name: str | None = None) -> str:
        """Return the user's call. With `study_name`, return the call that resumes that study."""
        if study_name:
            return f"initlab.compare(..., settings={{'study': {study_name!r}}})"
        return "initlab.compare(...)"
