"""How many networks `networks=auto` needs on simulated arms, against AdaStop."""

from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np

from initlab.analysis.grouping import build_tables
from initlab.config.composer import Composer
from initlab.config.grid import compose_analysis_config
from initlab.core.metrics import AMSE
from initlab.runner import rounds
from initlab.storage.cell_results import CellResults

CONFIG = compose_analysis_config(Composer("analyze"), [])
MAX_NETWORKS = 160
ROUND_SIZE = 20
# AdaStop 0.1.3 rejects above the largest permutation statistic, so the permutation count determines
# its true level. This count matches initlab's level; a larger one is more conservative.
PERMUTATIONS = 300
CASES: dict[str, tuple[list[float], int]] = {  # the arms' means, and the number of runs
    "two equal arms": ([0, 0], 2_000),
    "five equal arms": ([0] * 5, 400),
    "two, 1 apart": ([0, 1], 1_000),
    "two, 0.5 apart": ([0, 0.5], 1_000),
    "five, each 0.5 behind the last": ([0, 0.5, 1, 1.5, 2], 200),
    "one 0.6 ahead of four": ([0, 0.6, 0.6, 0.6, 0.6], 200),
}

Outcome = tuple[bool, bool, int]  # any difference was found; the best beat all others; networks


def benchmark_adastop(_: int) -> None:
    """Both test at 0.05, on the same scores, until the best arm has beaten the rest."""
    print("Normal arms with std 1: false verdicts or power, and mean networks in all")
    with ProcessPoolExecutor() as processes:
        for title, (means, run_count) in CASES.items():
            rng = np.random.default_rng(0)
            pools = rng.normal(np.array(means)[:, None], 1, (run_count, len(means), MAX_NETWORKS))
            methods: dict[str, Callable[..., Outcome]] = {"initlab": _run_initlab}
            methods["AdaStop"] = partial(_run_adastop, shuffled=True)
            if any(means):  # AdaStop's power depends on the order of the arms.
                methods["AdaStop, best first"] = partial(_run_adastop, shuffled=False)
            for name, run_method in methods.items():
                outcomes = np.array(
                    list(processes.map(run_method, pools, range(run_count), chunksize=10))
                )
                (false_rate, power, networks), error = (
                    outcomes.mean(0),
                    outcomes.std(0) / run_count**0.5,
                )
                rate_text = f"power {power:6.1%}" if any(means) else f"false {false_rate:6.1%}"
                print(
                    f"  {title:32}{name:21}{rate_text}{networks:6.0f} ± {error[2]:.0f}", flush=True
                )


def _run_initlab(pool: np.ndarray, _: int) -> Outcome:
    def build_cell(arm: int, size: int, looks: list[int | None]) -> CellResults:
        settings = {"dataset": "", "activation": "", "init": f"arm{arm}"}
        scores, looks = (
            {"amse": pool[arm, :size]},
            [*looks, rounds.count_rounds_left(size, MAX_NETWORKS, is_paired=False)],
        )
        return CellResults(settings, np.arange(size), scores, np.zeros(size, bool), looks=looks)

    cells = [build_cell(arm, ROUND_SIZE, []) for arm in range(len(pool))]
    while sizes := rounds.plan_next_round(dict.fromkeys(cells, MAX_NETWORKS), CONFIG).sizes:
        cells = [
            build_cell(index, sizes[c], c.looks) if c in sizes else c
            for index, c in enumerate(cells)
        ]
    (table,) = build_tables(cells, CONFIG, AMSE)
    return bool(table.beaten_arms), table.beaten_arms == set(table.arms[1:]), sum(map(len, cells))


def _run_adastop(pool: np.ndarray, seed: int, shuffled: bool) -> Outcome:
    """AdaStop needs new scores for every arm in an undecided pair, until one arm is unbeaten."""
    from adastop import MultipleAgentsComparator

    arms = np.random.default_rng(seed).permutation(len(pool)) if shuffled else range(len(pool))
    looks = MAX_NETWORKS // ROUND_SIZE
    comparator = MultipleAgentsComparator(ROUND_SIZE, looks, PERMUTATIONS, alpha=0.05, seed=seed)
    unbeaten_arms, active_arm_count, networks = set(arms), len(pool), 0
    for look in range(1, looks + 1):
        networks += ROUND_SIZE * active_arm_count
        comparator.partial_compare(
            {str(arm): pool[arm, : ROUND_SIZE * look] for arm in arms}, False
        )
        for pair in comparator.comparisons:
            if (decision := comparator.decisions[str(pair)]) in ("smaller", "larger"):
                unbeaten_arms.discard(arms[pair[int(decision == "smaller")]])
        if len(unbeaten_arms) == 1 or comparator.is_finished:
            break
        active_arm_count = len(np.unique(comparator.current_comparisons))
    return len(unbeaten_arms) < len(pool), unbeaten_arms == {0}, networks
