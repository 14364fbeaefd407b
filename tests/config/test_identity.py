from dataclasses import fields, is_dataclass

import pytest
from support import RINGS, make_cell, make_config

from initlab.config import identity
from initlab.config.identity import compute_base_seed, compute_settings
from initlab.core import settings as core_settings
from initlab.core.config import CellConfig, SharedConfig
from initlab.core.imports import resolve_target

# Fields that cannot change a result, or whose effect other settings or content hashes record.
NON_IDENTITY_FIELDS = {
    *(field.name for field in fields(SharedConfig)),
    *("protocol", "networks", "max_networks", "overridden_keys", "unused_keys"),
    *("init.target", "model.target", "optimizer.target", "optimizer.usual_lr"),
    *("dataset.reader", "dataset.optional_keys", "dataset.hidden", "dataset.path"),
    *("dataset.in_memory", "activation.layers", "trainer.accelerator"),
    *("backend", "train_fn", "batch", "dataset.factory"),
    *("trainer.cuda_graphs", "trainer.reproducible"),
    *("trainer.arguments", "optimizer.keeps_user_lr"),
}


def test_every_config_field_is_classified_as_identity_or_not():
    names = set()
    for field in fields(CellConfig):
        if is_dataclass(field.type) and field.name != "wandb":
            names |= {f"{field.name}.{inner_field.name}" for inner_field in fields(field.type)}
        else:
            names.add(field.name)
    assert names - NON_IDENTITY_FIELDS == set(identity.IDENTITY_FIELDS.values())


def test_new_setting_at_its_implicit_value_does_not_change_identity(monkeypatch):
    original = compute_settings(make_config())
    monkeypatch.setitem(identity.IDENTITY_FIELDS, "trainer.new", "trainer.accelerator")
    monkeypatch.setitem(core_settings.IMPLICIT_VALUES, "trainer.new", "auto")
    changed = compute_settings(make_config("trainer.accelerator=cpu"))
    assert compute_settings(make_config()) == original
    assert changed == original | {"trainer.new": "cpu"}
    assert compute_base_seed(changed) == compute_base_seed(original)


@pytest.mark.parametrize("import_path", identity.FUNCTION_IDENTIFIERS)
def test_stored_identifiers_refer_to_existing_functions(import_path):
    assert resolve_target(import_path, "init").__name__ == import_path.rpartition(".")[2]


def test_protocol_equals_its_individual_overrides():
    overrides = (
        *("model=standard", "loss=cross_entropy", "dataset.shuffle=true", "optimizer.lr=auto"),
        *("trainer.select=best", "trainer.max_steps=auto"),
    )
    assert make_cell(*overrides).settings == make_cell("protocol=fair").settings


@pytest.mark.parametrize(
    ("overrides", "protocol"),
    [
        ([], "paper"),
        (["model=standard", "model.norm=batch"], "paper"),
        (["dataset=census"], "paper"),
        (["model=cnn"], "fair"),
        (["dataset=mnist1d"], "fair"),
        (RINGS, "fair"),
    ],
)
def test_default_protocol_depends_on_dataset_and_model(overrides, protocol):
    assert make_config(*overrides).protocol == protocol


def test_folds_default_to_five_only_for_small_data_without_test_set():
    assert make_cell(*RINGS).config.dataset.folds == 5
    for overrides in (
        ["dataset=mnist1d"],
        ["protocol=fair"],
        [*RINGS, "dataset.test_fraction=0.3"],
    ):
        assert make_cell(*overrides).config.dataset.folds == 1
