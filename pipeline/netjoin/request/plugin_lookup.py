"""Resolve the `metric` and `method` arguments to `Space` and `Method` objects."""

import ast
from dataclasses import fields, replace
from typing import Any

from netjoin.errors import OptionError, create_option_error
from netjoin.inputs.columns.column_types import DENSE_OR_SPARSE
from netjoin_workers.core.registry import Plugin, Registry
from netjoin_workers.methods import METHODS
from netjoin_workers.methods.base import Method
from netjoin_workers.spaces import IMPLIED_SPACES, SPACES
from netjoin_workers.spaces.base import Space


def _evaluate_literal(node: ast.expr) -> Any:
    match node:
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [_evaluate_literal(item) for item in items]
        case ast.Name(id=name):
            return name
    return ast.literal_eval(node)


def parse_call(option: str, text: str) -> tuple[str, list[Any], dict[str, Any]]:
    """Parse "minkowski" or "minkowski(p=3)" into a name, positional and keyword arguments. Identifiers are strings."""
    if "(" not in text:
        return text, [], {}
    try:
        call: Any = ast.parse(text.strip(), mode="eval").body
        keywords = {keyword.arg: _evaluate_literal(keyword.value) for keyword in call.keywords}
        return call.func.id, [_evaluate_literal(argument) for argument in call.args], keywords
    except SyntaxError, ValueError, TypeError, AttributeError:
        raise create_option_error(option, text, "Write its options as in name(size=3, kind='word').") from None


def _resolve_plugin[PluginType: Plugin](
    option: str, value: Any, registry: Registry[PluginType], base_class: Any, extra_choices: tuple[str, ...] = ()
) -> PluginType:
    """Return the plugin for an instance, a class or a call as text. `extra_choices` only appear in the error."""
    if isinstance(value, base_class):
        plugin: PluginType = value
        return plugin
    if isinstance(value, type):
        value = getattr(value, "name", value)
    name, positional, keywords = parse_call(option, value) if isinstance(value, str) else ("", [], {})
    if name not in registry.class_paths:
        choices = ", ".join([*extra_choices, *registry.class_paths])
        raise create_option_error(option, value, f"Choose one of: {choices}.")
    try:
        return registry[name](*positional, **keywords)
    except TypeError:
        option_names = ", ".join(field.name for field in fields(registry[name]) if field.repr) or "no options"
        raise OptionError(f"`{option}` is {value!r}, but {name} takes {option_names}.") from None


def parse_metric(metric: Any) -> Space:
    """Return the space that `metric` specifies, without regard to the inputs."""
    if callable(metric) and not isinstance(metric, Space | type):
        from netjoin_workers.spaces.function import Function

        return Function(metric)
    return _resolve_plugin("metric", "euclidean" if metric is None else metric, SPACES, Space)


def get_input_type(metric: Any) -> str:
    """Return the type that inputs are read as under `metric`."""
    if isinstance(metric, str) and metric == "time":  # only a stored report names this implied space
        return "vectors"
    space = parse_metric(metric)
    return DENSE_OR_SPARSE if space.sparse_space_name else space.input_type


def resolve_space(metric: Any, implied_space: Space | None, row_type: str) -> Space:
    """Return the space for `metric` and the sources: they may imply one, or need its sparse or packed-bit variant."""
    if implied_space is not None:
        if metric not in (None, "euclidean", implied_space.spec, implied_space):
            raise OptionError(
                f"`metric` is {metric!r}, but these rows have a distance of their own ({implied_space.name}). "
                "Leave it out."
            )
        return implied_space
    space: Any = parse_metric(metric)
    if row_type == "sparse" and space.sparse_space_name:
        return IMPLIED_SPACES[space.sparse_space_name]()
    resolved: Space = replace(space, bits=True) if row_type == "bits" else space
    return resolved


def resolve_method(method: Any, space: Space) -> Method | None:
    """Return None for "auto", which leaves the choice to the planner."""
    if isinstance(method, str) and method == "auto":
        return None
    resolved = _resolve_plugin("method", method, METHODS, Method, ("auto",))
    if not resolved.supports_space(space):
        supported_names = [name for name in METHODS.class_paths if METHODS[name]().supports_space(space)]
        raise OptionError(
            f"`method` {resolved.name} cannot search under {space.name}. Choose auto, or: {', '.join(supported_names)}."
        )
    return resolved


def load_plugin_class(registry: Registry[Any], module_name: str, class_name: str) -> Any:
    """Implement `__getattr__` for a module that exports the classes of `registry` lazily."""
    if class_name not in registry.names_by_class:
        raise AttributeError(f"module {module_name!r} has no attribute {class_name!r}")
    return registry[registry.names_by_class[class_name]]
