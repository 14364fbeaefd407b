"""`networks=auto`: add trials in rounds to the arms whose comparisons are undecided."""

from collections.abc import Mapping
from dataclasses import dataclass

from initlab.analysis.comparison import ComparisonTable
from initlab.analysis.grouping import build_tables, get_default_metric
from initlab.analysis.pairs import Verdict
from initlab.core.config import VerdictConfig
from initlab.core.metrics import resolve_metric
from initlab.storage.cell_results import CellResults

FIRST_PAIRED_SIZES = (5, 10, 20)
FIRST_UNPAIRED_SIZES = (20, 30)


@dataclass(frozen=True)
class RoundPlan:
    sizes: dict[CellResults, int]  # The cells to extend, with their new trial counts.
    stop_reasons: list[str]  # One line for each finished table.


def list_round_sizes(max_size: int, is_paired: bool) -> list[int]:
    """Return 5, 10, 20, 40, 60, 80, 120, ... for paired trials, or else 20, 30, 40, 60, 80, ...

    Larger steps overshoot, and with smaller steps each round gets too little of alpha.
    """
    sizes = {*(FIRST_PAIRED_SIZES if is_paired else FIRST_UNPAIRED_SIZES)}
    for exponent in range(max_size.bit_length()):
        sizes |= {40 * 2**exponent, 60 * 2**exponent}
    return sorted({min(size, max_size) for size in sizes})


def count_rounds_left(size: int, max_size: int, is_paired: bool) -> int:
    """Include the round that extends a cell to `size`."""
    return sum(round_size >= size for round_size in list_round_sizes(max_size, is_paired))


def plan_next_round(max_sizes: Mapping[CellResults, int], config: VerdictConfig) -> RoundPlan:
    """`max_sizes` has every cell, with the largest size that it may reach."""
    cells = list(max_sizes)
    metric = resolve_metric(
        config.metric or get_default_metric(cells).name, config.higher_is_better
    )
    sizes: dict[CellResults, int] = {}
    stop_reasons = []
    for table in build_tables(cells, config, metric, config.compare or "init"):
        undecided_pairs = [pair for pair in table.open_pairs if pair.networks_needed]
        extensible_cells = []
        for pair in undecided_pairs if table.has_learned else []:
            smaller_cell = min(pair.a.cell, pair.b.cell, key=len)
            if len(smaller_cell) < max_sizes[smaller_cell]:
                extensible_cells += [pair.a.cell, pair.b.cell]
        if not extensible_cells:
            max_size = max(max_sizes[arm.cell] for arm in table.arms)
            stop_reasons.append(f"{table.title}: {_describe_stop_reason(table, max_size)}")
            continue

        # An arm that is undecided again, or new, catches up before the others grow.
        smallest_cell = min(extensible_cells, key=len)
        round_sizes = list_round_sizes(max_sizes[smallest_cell], smallest_cell.is_paired)
        next_size = min(size for size in round_sizes if size > len(smallest_cell))
        for cell in extensible_cells:
            if len(cell) < min(next_size, max_sizes[cell]):
                sizes[cell] = min(next_size, max_sizes[cell])
    return RoundPlan(sizes, stop_reasons)


def _describe_stop_reason(table: ComparisonTable, max_size: int) -> str:
    if not table.has_learned:
        return "stopped, because nothing learned"
    for pair in table.open_pairs:
        if pair.networks_needed and min(len(pair.a.cell), len(pair.b.cell)) >= max_size:
            return f"max_networks={max_size} was reached before the verdict was decided"
    if table.open_pairs or len(table.arms) == 1:
        return "stopped undecided, because more networks would not decide it"
    if table.baseline:
        return f"decided: every initialiser has a verdict against {table.baseline.label}"
    leader = table.leader
    equivalent_labels = [
        pair.b.label for pair in table.get_pairs(leader) if pair.verdict == Verdict.EQUIVALENT
    ]
    if equivalent_labels:
        labels = ", ".join([leader.label, *equivalent_labels])
        return f"decided: the leaders are equivalent ({labels})"
    return f"decided: {leader.label} leads"
