"""Plugins (spaces and methods): frozen dataclasses whose fields are their options, imported when a job names them."""

import math
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, fields
from importlib import import_module
from numbers import Integral, Real
from typing import Any, ClassVar

from netjoin_workers.core.errors import OptionError


def _declare_option(default: Any, is_valid: Callable[[Any], bool], requirement: str) -> Any:
    return field(default=default, metadata={"is_valid": is_valid, "requirement": requirement})


def _is_in_range(value: Any, number_type: Any, min_value: float, max_value: float) -> bool:
    return isinstance(value, number_type) and not isinstance(value, bool) and min_value <= value <= max_value


def declare_integer(default: int | None, min_value: int, max_value: int) -> Any:
    def is_valid(value: Any) -> bool:
        return _is_in_range(value, Integral, min_value, max_value)

    return _declare_option(default, is_valid, f"an integer from {min_value:,} to {max_value:,}")


def declare_number(default: float, min_value: float, max_value: float = math.inf) -> Any:
    def is_valid(value: Any) -> bool:
        # An int can be too large to convert to float.
        return _is_in_range(value, Real, min_value, max_value) and (value == math.inf or value <= sys.float_info.max)

    return _declare_option(default, is_valid, f"a number from {min_value:g} to {max_value:g}")


def declare_choice(default: Any, choices: Collection[Any] = (False, True)) -> Any:
    return _declare_option(default, list(choices).__contains__, f"one of {', '.join(map(repr, choices))}")


@dataclass(frozen=True)
class Plugin:
    """Validates the options that are declared with `declare_integer`, `declare_number` or `declare_choice`."""

    name: ClassVar[str]

    def __post_init__(self) -> None:
        for option in fields(self):
            value = getattr(self, option.name)
            if option.metadata and value is not option.default and not option.metadata["is_valid"](value):
                requirement = option.metadata["requirement"]
                raise OptionError(f"`{option.name}` of {self.name} is {value!r:.60}. It must be {requirement}.")

    @property
    def spec(self) -> str:
        """The plugin as a user would type it, such as "minkowski(p=3)". A field with repr=False is not an option."""
        options = [(option, getattr(self, option.name)) for option in fields(self) if option.repr]
        arguments = [f"{option.name}={value!r}" for option, value in options if value != option.default]
        return f"{self.name}({', '.join(arguments)})" if arguments else self.name


@dataclass(frozen=True)
class Registry[PluginType]:
    package: str
    class_paths: dict[str, str]  # from a plugin's name to its "module.Class" within `package`

    def __getitem__(self, name: str) -> type[PluginType]:
        module_name, _, class_name = self.class_paths[name].rpartition(".")
        plugin_class: type[PluginType] = getattr(import_module(f"{self.package}.{module_name}"), class_name)
        return plugin_class

    @property
    def names_by_class(self) -> dict[str, str]:
        """From each class name to the name under which it is registered."""
        return {class_path.rpartition(".")[2]: name for name, class_path in self.class_paths.items()}
