"""Diagnose the initialised model of a cell, on its first training rows."""

import torch
from torch import Tensor

from initlab.backends.inputs import SAMPLE_ROWS, SplitEncoder, get_epoch_order
from initlab.backends.model_factory import ModelFactory
from initlab.backends.user.base import build_seeded_model
from initlab.backends.user.selection import USER_CODE_BACKENDS
from initlab.core.specs import CellSpec
from initlab.diagnostics.diagnosis import Diagnosis, diagnose_model
from initlab.graph.execution import preserve_rng_state

CPU = torch.device("cpu")


@preserve_rng_state()
def diagnose_cell(cell: CellSpec) -> Diagnosis:
    config, split = cell.config, cell.splits[0]
    gain = None if config.init.gain == "auto" else config.init.gain
    if config.backend != "builtin":
        backend = USER_CODE_BACKENDS[config.backend](CPU)
        model = build_seeded_model(cell, config.seed)
        backend.initialize_model(model, cell, config.seed, gain)
        return diagnose_model(model, backend.get_probe(cell).batch)

    row_indices = torch.as_tensor(get_epoch_order(config, split, 0)[:SAMPLE_ROWS])
    encoder = SplitEncoder(cell, [split], torch.float32, CPU)
    (inputs,), (targets,) = encoder.encode_rows(row_indices[None])
    target: Tensor = targets.argmax(0) if config.loss.name == "cross_entropy" else targets.T
    model = ModelFactory(cell, split).create_initialized_model(config.seed, config.seed, gain)
    return diagnose_model(model, inputs, target)
