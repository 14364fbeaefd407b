"""Find the residual branches: the sums whose two terms are computed from the same tensor."""

import heapq
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from initlab.graph.operations import Operation

MAX_SHORTCUT_DEPTH = 1  # A projection.
GATE_OPERATORS = ("sigmoid", "hardsigmoid", "_softmax", "_safe_softmax")


@dataclass(frozen=True)
class ResidualBranch:
    weight_names: set[str]
    last_weight_names: set[str]
    depth: int


@dataclass(frozen=True)
class Paths:
    """All paths from a fork to one term of a sum. A depth counts the layers on a path."""

    end: Operation
    operations: set[Operation]
    min_depth: float
    max_depth: int

    @property
    def weight_names(self) -> set[str]:
        return _collect_weight_names(self.operations)


def find_residual_branches(operations: Sequence[Operation]) -> list[ResidualBranch]:
    branches = []
    for operation in operations:
        terms = operation.parents
        if operation.name != "add" or len(set(terms)) != 2:
            continue
        fork, ancestors = _find_latest_common_ancestor(*terms)
        if fork is None:
            continue
        all_paths = [_measure_paths(fork, term, ancestors[term]) for term in terms]
        shortcut, branch = sorted(all_paths, key=lambda paths: paths.min_depth)
        if shortcut.min_depth > MAX_SHORTCUT_DEPTH or shortcut.min_depth == branch.min_depth:
            continue
        if shortcut.weight_names & branch.weight_names:  # An unrolled recurrence.
            continue
        last_names = _find_last_weights(branch, GATE_OPERATORS) or _find_last_weights(branch, ())
        branches.append(ResidualBranch(branch.weight_names, last_names, branch.max_depth))
    return branches


def _find_latest_common_ancestor(
    first: Operation, second: Operation
) -> tuple[Operation | None, dict[Operation, list[Operation]]]:
    """Also return each term's ancestors that ran after it, including the term, latest first."""
    ancestors: dict[Operation, list[Operation]] = {first: [], second: []}
    reached_terms = {first: {first}, second: {second}}
    pending = sorted([(-first.index, first), (-second.index, second)])
    while pending:
        _, operation = heapq.heappop(pending)
        if len(reached_terms[operation]) == 2:
            return operation, ancestors
        (term,) = reached_terms[operation]
        ancestors[term].append(operation)
        for parent in operation.parents:
            if parent not in reached_terms:
                heapq.heappush(pending, (-parent.index, parent))
            reached_terms.setdefault(parent, set()).add(term)
    return None, ancestors


def _measure_paths(fork: Operation, end: Operation, ancestors: list[Operation]) -> Paths:
    min_depths, max_depths = {fork: 0}, {fork: 0}
    for operation in reversed(ancestors):
        if parents := [parent for parent in operation.parents if parent in min_depths]:
            is_layer = bool(operation.layouts)
            min_depths[operation] = min(min_depths[parent] for parent in parents) + is_layer
            max_depths[operation] = max(max_depths[parent] for parent in parents) + is_layer
    return Paths(end, set(min_depths) - {fork}, min_depths.get(end, math.inf), max_depths[end])


def _find_last_weights(branch: Paths, blocking_operators: Sequence[str]) -> set[str]:
    """Search backwards from the branch's end, up to the first layer on each path."""
    last_operations = []
    pending, visited = [branch.end], set()
    while pending:
        operation = pending.pop()
        if operation in visited or operation not in branch.operations:
            continue
        visited.add(operation)
        if operation.layouts:
            last_operations.append(operation)
        elif operation.name not in blocking_operators:
            pending += operation.parents
    return _collect_weight_names(last_operations)


def _collect_weight_names(operations: Iterable[Operation]) -> set[str]:
    return {name for operation in operations for name in operation.layouts}
