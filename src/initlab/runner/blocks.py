"""Divide trials into blocks. A block is the unit of work of a worker, and trains as populations."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

from initlab.backends.batches import compute_batch_key
from initlab.core.settings import compute_digest, exclude_groups
from initlab.core.specs import CellSpec
from initlab.runner.search import count_first_stage_fits
from initlab.runner.trials import TrialId, TrialRunner

# With fewer groups than this for each worker, every group is divided among all workers. Dividing
# paired trials costs more, because each part builds the batches of its splits again.
MIN_GROUPS_PER_WORKER = 8
MIN_PAIRED_GROUPS_PER_WORKER = 2

Block = list[TrialId]


def build_blocks(
    runner: TrialRunner, trial_ids: Sequence[TrialId], worker_count: int
) -> list[Block]:
    single_blocks = []  # The user's training code runs one trial at a time.
    population_keys = {}
    trials_by_population = defaultdict(list)
    for trial_id in trial_ids:
        cell = runner.cells_by_key[trial_id.cell_key]
        if cell.config.backend != "builtin":
            single_blocks.append([trial_id])
            continue
        if cell.key not in population_keys:
            population_keys[cell.key] = compute_population_key(cell)
        trials_by_population[population_keys[cell.key]].append(trial_id)
    groups = []
    for population_trials in trials_by_population.values():
        groups += _group_by_splits(runner, population_trials)
    blocks = []
    for group in groups:
        blocks += _divide_group(runner, group, len(groups), worker_count)
    return blocks + single_blocks


def compute_population_key(cell: CellSpec) -> str:
    """Return a key that is equal for cells whose networks can train in one population."""
    shared_settings = exclude_groups(cell.settings, "init", "seed")
    return compute_digest([compute_batch_key(cell), cell.traits.supports_vmap, shared_settings])


def _group_by_splits(runner: TrialRunner, trial_ids: list[TrialId]) -> list[Block]:
    """Keep the trials of one split together, and limit the number of splits in a group."""
    cell = runner.cells_by_key[trial_ids[0].cell_key]
    if not cell.config.is_paired:
        return [trial_ids]
    max_split_count = runner.get_backend(cell).get_max_split_count(cell)
    trial_ids = sorted(trial_ids, key=lambda trial_id: trial_id.index)
    groups = defaultdict(list)
    for trial_id in trial_ids:
        groups[(trial_id.index - trial_ids[0].index) // max_split_count].append(trial_id)
    return list(groups.values())


def _divide_group(
    runner: TrialRunner, trial_ids: Block, group_count: int, worker_count: int
) -> list[Block]:
    """Return blocks of nearly equal size whose first stage fits in one population."""
    cell = runner.cells_by_key[trial_ids[0].cell_key]
    max_population_size = runner.get_backend(cell).get_max_population_size(cell)
    max_size = max(1, max_population_size // count_first_stage_fits(cell.config.tuned_count))
    min_groups = MIN_PAIRED_GROUPS_PER_WORKER if cell.config.is_paired else MIN_GROUPS_PER_WORKER
    count_multiple = 1 if group_count >= min_groups * worker_count else worker_count
    count = count_multiple * math.ceil(len(trial_ids) / max_size / count_multiple)
    count = min(count, len(trial_ids))
    # An even size divides into the tiles of the sparse first layer.
    size_multiple = 2 if len(trial_ids) > 8 * count else 1
    unit_count = len(trial_ids) // size_multiple
    starts = [unit_count * index // count * size_multiple for index in range(count)]
    boundaries = sorted({*starts, len(trial_ids)})
    return [trial_ids[start:stop] for start, stop in pairwise(boundaries)]
