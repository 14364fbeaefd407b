"""Decide which parameters an initialiser may set."""

import difflib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn

from initlab.core.errors import InputError, require
from initlab.core.text import format_truncated_list
from initlab.graph.layers import LayerGraph
from initlab.graph.weights import Weight


def select_weights(
    weights: Mapping[str, Weight], include: Sequence[str], exclude: Sequence[str]
) -> set[str]:
    """Return the names of the weights and biases that the patterns and the model leave to set."""
    names = match_patterns(weights, include, exclude)
    has_frozen_matrix = any(w.is_matrix and not w.is_trainable for w in weights.values())
    selected_names = set()
    for name in names:
        weight = weights[name]
        is_protected = any(getattr(p, "_no_reinit", False) for p in weight.parameters)
        if not weight.is_trainable or is_protected:
            continue
        # An adapter, such as LoRA, starts at zero so that it keeps the pretrained function.
        if has_frozen_matrix and not include and weight.read().ndim > 1 and not weight.read().any():
            continue
        selected_names.add(name)
    return selected_names


def match_patterns(
    weights: Mapping[str, Weight], include: Sequence[str], exclude: Sequence[str]
) -> set[str]:
    names = set() if include else set(weights)
    for pattern in include:
        matches = _match_pattern(weights, pattern, "include")
        require(
            any(weights[name].is_trainable for name in matches),
            f"init.include={pattern!r} matches only frozen parameters, which are never set",
        )
        names |= matches
    for pattern in exclude:
        names -= _match_pattern(weights, pattern, "exclude")
    return names


def require_resolved_weights(graph: LayerGraph, selected_names: set[str]) -> None:
    names = [name for name in graph.unresolved_names if name in selected_names]
    if not names:
        return
    remedy = "Pass batch=, a batch of inputs"
    if graph.is_traced:
        remedy = "Use a batch that reaches it, set it in a function of `model`"
    raise InputError(
        f"cannot determine the fan-in of {format_truncated_list(names, 8)}. {remedy}, or leave it "
        f"unchanged with init.exclude={names[:8]} (in initialize, exclude=)."
    )


def find_frozen_copies(model: nn.Module) -> list[tuple[Tensor, Tensor]]:
    """Return (copy, original) for the parameters of frozen modules that equal a trainable one."""
    if all(parameter.requires_grad for parameter in model.parameters()):
        return []
    candidates = defaultdict(list)
    for module in model.modules():
        parameters = list(module.parameters(recurse=False))
        samples = [p.detach().flatten()[:: max(1, p.numel() // 8)].tolist() for p in parameters]
        if any(len(set(sample)) > 1 for sample in samples):  # Constants are equal by coincidence.
            candidates[repr([samples, [p.shape for p in parameters]])].append(parameters)

    pairs: list[tuple[Tensor, Tensor]] = []
    for group in candidates.values():
        originals = [ps for ps in group if any(p.requires_grad for p in ps)]
        copies = [ps for ps in group if not any(p.requires_grad for p in ps)]
        # A stack of identical layers and its copy correspond in definition order.
        if originals and len(copies) % len(originals) == 0:
            for index, copy in enumerate(copies):
                module_pairs = list(zip(copy, originals[index % len(originals)], strict=True))
                if all(torch.equal(a, b.to(a)) for a, b in module_pairs):
                    pairs += module_pairs
    return pairs


def _match_pattern(weights: Mapping[str, Weight], pattern: str, key: str) -> set[str]:
    matches = set()
    for name, weight in weights.items():
        if any(fnmatchcase(alias, pattern) for alias in weight.aliases):
            matches.add(name)
    if not matches:
        nearest_names = sorted(weights, key=lambda name: -_measure_similarity(pattern, name))[:3]
        raise InputError(
            f"init.{key}={pattern!r} matches no parameter. "
            f"The nearest names are {', '.join(nearest_names)}."
        )
    return matches


def _measure_similarity(pattern: str, name: str) -> float:
    return difflib.SequenceMatcher(None, pattern.strip("*").casefold(), name.casefold()).ratio()
