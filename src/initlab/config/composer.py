"""The adapter to Hydra's grammar, config groups and search path.

This is the only module that uses Hydra's private API. Hydra composes once for each combination of
config files. `initlab.config.grid` then assigns plain values, which is about 1,000 times faster.
"""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import CachingConfigRepository
from hydra._internal.defaults_list import create_defaults_list
from hydra._internal.utils import create_config_search_path, get_args_parser
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override as HydraOverride
from hydra.core.override_parser.types import QuotedString, RangeSweep, ValueType
from hydra.errors import HydraException, OverrideParseException
from hydra.types import RunMode
from hydra.version import VersionBase, _get_version
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from initlab.config.files import CONFIG_DIRECTORY, list_options
from initlab.core.checks import require_choice
from initlab.core.errors import InputError, require

MAX_CELLS = 10_000


@dataclass(frozen=True)
class Override:
    key: str
    values: list[Any]  # More than one value is a sweep.
    adds_key: bool = False  # Written as +key=value, so the key need not exist.
    is_glob: bool = False


@dataclass(frozen=True)
class Composition:
    values: dict[str, Any]
    selected_options: dict[str, Any]  # By config group.


def create_argument_parser() -> argparse.ArgumentParser:
    return get_args_parser()


class CopyingRepository(CachingConfigRepository):
    """Returns copies, because Hydra's merge mutates the configs that it loads."""

    def load_config(self, config_path: str) -> Any:
        return deepcopy(super().load_config(config_path))


class Composer:
    """Composes the config `config_name` ("train" or "analyze") without Hydra's global state."""

    def __init__(self, config_name: str, config_dir: str | None = None) -> None:
        self.config_name = config_name
        self.user_directory = Path(config_dir).resolve() if config_dir else None
        search_path = create_config_search_path(str(CONFIG_DIRECTORY))
        if self.user_directory:
            require(self.user_directory.is_dir(), f"--config-dir {config_dir} is not a directory")
            url = f"file://{self.user_directory}"
            search_path.prepend("command-line", url, SearchPathQuery("schema"))
        self.loader = ConfigLoaderImpl(search_path)
        self.repository = CachingConfigRepository(self.loader.repository)
        self.copying_repository = CopyingRepository(self.loader.repository)
        self.parser = OverridesParser.create(self.loader)
        self.composition_cache: dict[str, Composition] = {}
        self.groups: list[str] = []
        if config_name == "train":
            self.groups = [path.name for path in CONFIG_DIRECTORY.iterdir() if path.is_dir()]

    def parse_override(self, argument: str) -> Override:
        with use_hydra():
            override = self.parser.parse_overrides([argument])[0]
            key = override.key_or_group
            require(
                not override.is_delete() and not override.package,
                f"write {key}=null, not {argument}",
            )
            require(
                not override.is_interval_sweep(), f"{argument}: list the values, or use range()"
            )
            values = list(islice(_iterate_values(override), MAX_CELLS + 1))
        adds_key = override.is_add() or override.is_force_add()
        return Override(key, values, adds_key, override.value_type == ValueType.GLOB_CHOICE_SWEEP)

    def compose_config(self, group_options: dict[str, Any]) -> Composition:
        """Compose the config with `group_options`. The caller may mutate the returned values."""
        cache_key = repr(sorted(group_options.items()))
        if cache_key not in self.composition_cache:
            self.composition_cache[cache_key] = self._compose_uncached(group_options)
        composition = self.composition_cache[cache_key]
        return Composition(deepcopy(composition.values), composition.selected_options)

    def compose_hydra_config(self, group_options: dict[str, Any], arguments: list[str]) -> Any:
        """Return the `hydra` node, which holds the run mode, the sweeper and the launcher."""
        with use_hydra():
            overrides = self._format_group_overrides(group_options) + arguments
            return self.loader.load_configuration(self.config_name, overrides, RunMode.RUN).hydra

    def _compose_uncached(self, group_options: dict[str, Any]) -> Composition:
        with use_hydra():
            defaults_list = create_defaults_list(
                self.repository,
                self.config_name,
                self.parser.parse_overrides(self._format_group_overrides(group_options)),
                prepend_hydra=True,
                skip_missing=False,
            )
            defaults = [
                default
                for default in defaults_list.defaults
                if not str(default.config_path).startswith("hydra/")
            ]
            config = self.loader._compose_config_from_defaults_list(
                defaults, self.copying_repository
            )
        values: Any = OmegaConf.to_container(config)
        values.pop("hydra", None)
        return Composition(values, defaults_list.overrides.known_choices)

    def _format_group_overrides(self, group_options: dict[str, Any]) -> list[str]:
        overrides = []
        for group, option in group_options.items():
            if option is None:
                overrides.append(f"~{group}")
                continue
            user_options = set()
            if self.user_directory and self.user_directory != CONFIG_DIRECTORY:
                user_options = {path.stem for path in self.user_directory.glob(f"{group}/*.yaml")}
            require_choice(group, option, sorted({*list_options(group), *user_options}))
            require(
                option not in user_options or option not in list_options(group),
                f"{self.user_directory}/{group}/{option}.yaml has the name of a built-in; "
                "rename it",
            )
            overrides.append(f"{group}='{option}'")
        return overrides


def resolve_interpolations(values: dict[str, Any]) -> Any:
    if "${" not in repr(values):
        return values
    with use_hydra():
        return OmegaConf.to_container(OmegaConf.create(values), resolve=True)


@contextmanager
def use_hydra() -> Iterator[None]:
    """Temporarily select Hydra 1.3's behaviour, and convert Hydra's errors to `InputError`."""
    version = VersionBase.instance()
    previous_version = version.version_base
    version.setbase(_get_version("1.3"))
    try:
        yield
    except OverrideParseException as error:
        key, _, value = error.override.partition("=")
        raise InputError(
            f"cannot parse {error.override}. Write key=value, and quote a value with special "
            f"characters twice: \"{key}='{value}'\""
        ) from error
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        raise InputError(str(error).partition("Config search path")[0].strip()) from error
    finally:
        version.version_base = previous_version


def _iterate_values(override: HydraOverride) -> Iterator[Any]:
    value = override.value()
    if isinstance(value, RangeSweep) and value.step:
        return _iterate_range(value)
    if override.is_sweep_override():
        return map(_remove_quotes, override.sweep_iterator())
    return iter([value])


def _iterate_range(sweep: RangeSweep) -> Iterator[int | float]:
    """Count in decimal arithmetic, so that range(0.1, 0.4, 0.1) ends at exactly 0.3."""
    arguments = (sweep.start, sweep.stop, sweep.step)
    number_type = int if all(isinstance(argument, int) for argument in arguments) else float
    value, stop, step = (Decimal(str(argument)) for argument in arguments)
    while (stop - value) / step > 0:
        yield number_type(value)
        value += step


def _remove_quotes(value: Any) -> Any:
    if isinstance(value, list):
        return [_remove_quotes(item) for item in value]
    if isinstance(value, dict):
        return {key: _remove_quotes(item) for key, item in value.items()}
    return value.text if isinstance(value, QuotedString) else value
