"""Cite each initialiser by what it computes, and never by the name that it was given."""

from pathlib import Path

import yaml

from initlab import initializers
from initlab.storage.cell_results import CellResults

REFERENCES = yaml.safe_load(Path(__file__).with_name("references.yaml").read_text(encoding="utf-8"))
FORMULA_SOURCES = {
    initializers.he_: "He et al., 2015",
    initializers.he_uniform_: "with the variance of He et al., 2015",
    initializers.nox_: "the normalised initialisation of Glorot and Bengio, 2010",
    initializers.glorot_normal_: "with the variance of Glorot and Bengio, 2010",
    initializers.xavier_: "the common heuristic that is the baseline in Glorot and Bengio, 2010",
    initializers.lecun_: "LeCun et al., 1998b",
    initializers.plutonian_: "Karem, 2023",
    initializers.self_root_: "Karem, 2023",
}
FUNCTION_SOURCES = {  # By the last part of `init.function`.
    "default_": "the model's own initial weights",
    "fixup_": "the weights of Zhang et al., 2019, without their scalar biases and multipliers",
    "gpt2_": "normal, with the residual scaling of Radford et al., 2019",
    "kaiming_normal_": "after He et al., 2015",
    "kaiming_uniform_": "after He et al., 2015",
    "kumar_": "after Kumar, 2017",
    "orthogonal_": "orthogonal; Saxe et al., 2014",
    "trunc_normal_": "truncated normal",
    "xavier_normal_": "with the variance of Glorot and Bengio, 2010",
    "xavier_uniform_": "the normalised initialisation of Glorot and Bengio, 2010",
}
DATASET_SOURCES = {
    "census": "Meek et al., 2002",
    "fashion_mnist": "Xiao et al., 2017",
    "mnist": "LeCun et al., 1998a",
    "mnist1d": "Greydanus and Kobak, 2024",
}


def list_initializer_sources(cell: CellResults) -> list[str]:
    settings = cell.stored_settings
    function_name = settings.get("init.function", "").rpartition(".")[2]
    sources = [FORMULA_SOURCES.get(cell.formula) if cell.formula else None]
    sources.append(FUNCTION_SOURCES.get(function_name))
    if settings.get("init.unit_variance"):
        sources.append("each layer rescaled to unit output variance, after Mishkin and Matas, 2016")
    return list(filter(None, sources))


def get_dataset_source(cell: CellResults) -> str | None:
    """Images from another directory may not be the dataset whose reader loaded them."""
    is_other_data = cell.settings.get("dataset.title", "").startswith("images in ")
    return None if is_other_data else DATASET_SOURCES.get(cell.settings["dataset"])


def list_references(text: str) -> list[str]:
    return sorted(reference for key, reference in REFERENCES.items() if key in text)
