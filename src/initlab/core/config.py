"""The typed configuration of both commands. Field names are the keys of conf/*.yaml.

`initlab.config` builds and validates these values. docs/reference/settings.md describes each key.
"""

from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, Literal, Self

from initlab.core.imports import is_builtin_target

Auto = Literal["auto"]


class StrictConfig:
    """Base class that makes pydantic reject unknown keys."""

    __pydantic_config__: ClassVar[Any] = {"extra": "forbid", "coerce_numbers_to_str": True}


@dataclass(frozen=True)
class WandbConfig(StrictConfig):
    mode: str
    project: str
    entity: str | None


@dataclass(frozen=True)
class VerdictConfig(StrictConfig):
    """The settings of the statistical tests, in the analysis and under `networks=auto`."""

    metric: str | None
    higher_is_better: bool | None
    compare: str | None
    baseline: str | None
    alpha: float
    margin: float
    loss_threshold: float | None


VERDICT_KEYS = tuple(key.name for key in fields(VerdictConfig))


@dataclass(frozen=True)
class SharedConfig(VerdictConfig):
    """The settings that both commands accept."""

    study: str | None
    results_dir: str
    wandb: WandbConfig


@dataclass(frozen=True)
class AnalysisConfig(SharedConfig):
    source: str | None
    out: str | None
    by: list[str] | str | None
    sheet: str | None
    decimal: str | None
    encoding: str | None
    run_column: Literal[False] | str | None
    paired: bool | None
    select: dict[str, Any]
    names: dict[str, str]
    claims: bool
    report: bool
    publish: bool


@dataclass(frozen=True)
class InitConfig(StrictConfig):
    name: str
    gain: float | Auto | None  # None acts as 1, and keeps the default of a `gain` parameter.
    target: Any  # A function or its dotted path.
    arguments: dict[str, Any]
    include: list[str]  # Glob patterns of parameter names. Empty means all.
    exclude: list[str]
    unit_variance: bool = False

    @property
    def has_patterns(self) -> bool:
        return bool(self.include or self.exclude)


@dataclass(frozen=True)
class ActivationConfig(StrictConfig):
    name: str
    layers: list[str] | None

    @property
    def names(self) -> list[str]:
        return self.layers or [self.name]


@dataclass(frozen=True)
class DatasetConfig(StrictConfig):
    name: str
    reader: str  # A key of `initlab.data.loading.READERS`.
    optional_keys: list[str]  # The optional keys below that this dataset accepts.
    hidden: list[int]  # The default of `model.hidden`.
    batch_size: int
    shuffle: bool
    folds: int | Auto
    train_rows: list[int] | None
    test_rows: list[int] | None
    path: str | None
    target: str | None
    task: str | None
    drop: list[str] | None
    keep: list[str] | None
    categorical: list[str] | None
    decimal: str | None
    header: bool | None
    sheet: str | None
    encoding: str | None
    date_format: str | None
    group_column: Literal[False] | str | None  # None groups identical rows. False groups nothing.
    time_column: str | None
    standardize: bool | None
    test_fraction: float | None
    title: str | None = None  # The name to report, if the Python API's `data` gives one.
    in_memory: Any = None  # The `data` argument of the Python API, instead of `path`.
    # The `_target_` that builds a LightningDataModule, and its arguments.
    factory: dict[str, Any] = field(default_factory=dict)

    @property
    def is_external(self) -> bool:
        """Whether the user's training code reads and splits the data."""
        return self.reader == "external"


@dataclass(frozen=True)
class ModelConfig(StrictConfig):
    name: str
    hidden: list[int]
    output: str
    norm: str
    dropout: float
    target: Any  # A function or its dotted path. None selects a built-in MLP.
    arguments: dict[str, Any]

    @property
    def is_user_defined(self) -> bool:
        return self.target is not None and not is_builtin_target(self.target)

    @property
    def is_plain_mlp(self) -> bool:
        """Whether this is a built-in MLP without normalisation or dropout."""
        return self.target is None and self.norm == "none" and not self.dropout


@dataclass(frozen=True)
class LossConfig(StrictConfig):
    name: str  # "auto" until the task is known.


@dataclass(frozen=True)
class OptimizerConfig(StrictConfig):
    name: str
    lr: float | Auto
    usual_lr: float
    momentum: float | None
    weight_decay: float
    schedule: str
    target: str | None
    arguments: dict[str, Any]
    keeps_user_lr: bool = False  # `lr` is ignored, and the user's training code sets its own.


@dataclass(frozen=True)
class TrainerConfig(StrictConfig):
    max_epochs: int | None
    max_steps: int | Auto | None
    select: str
    accelerator: str
    precision: str
    cuda_graphs: bool
    reproducible: bool
    arguments: dict[str, Any]  # Further arguments of the Trainer of a LightningModule.


@dataclass(frozen=True)
class CellConfig(SharedConfig):
    """The configuration of one point of a sweep's grid."""

    protocol: str
    init: InitConfig
    activation: ActivationConfig
    dataset: DatasetConfig
    model: ModelConfig
    loss: LossConfig
    optimizer: OptimizerConfig
    trainer: TrainerConfig
    networks: int | Auto
    max_networks: int
    seed: int
    overridden_keys: list[str]  # The keys that the user set.
    unused_keys: dict[str, str]  # Overridden keys without effect on this cell, with the reason.
    backend: str = "builtin"  # What trains: "builtin", "lightning" or "function".
    train_fn: Any = None
    train_fn_arguments: dict[str, Any] = field(default_factory=dict)
    batch: Any = None  # The model's inputs, from which its layers are found.

    @property
    def layer_activations(self) -> list[str]:
        """The activation of each layer of a built-in MLP, including the output layer."""
        names = self.activation.names
        hidden_activations = self.activation.layers or names * len(self.model.hidden)
        output_activation = names[-1] if self.model.output == "same" else self.model.output
        return [*hidden_activations, output_activation]

    @property
    def tuned_count(self) -> int:
        """The number of hyperparameters that each trial searches."""
        return [self.optimizer.lr, self.init.gain].count("auto")

    @property
    def is_tuned(self) -> bool:
        return self.tuned_count > 0

    @property
    def is_paired(self) -> bool:
        """Whether each trial has its own split and search, which all initialisers share.

        Otherwise, as in the paper, the networks are independent and share one split.
        """
        return self.protocol == "fair" or self.is_tuned or self.dataset.folds != 1

    @property
    def uses_validation(self) -> bool:
        return self.is_tuned or self.trainer.select == "best" or self.backend != "builtin"

    def mark_unused(self, key: str, reason: str) -> Self:
        """Return a copy that lists `key` as unused, if the user set it."""
        if key not in self.overridden_keys:
            return self
        return replace(self, unused_keys=self.unused_keys | {key: reason})
