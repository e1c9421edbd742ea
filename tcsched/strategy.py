"""The registry of each operator's implementations.

An implementation has a name, a condition and a priority level. The `wmma` template has level 10, and the others
have 20. Of those whose condition holds, the highest level serves, unless the log has a measurement.

`op` is an operator's name, such as "dense", or "*" for all. Each change returns a handle: call its `undo()`, or use it
in a `with` block.
"""

from tcsched._base.errors import Refused, unknown
from tcsched._search.strategy import registry as _registry

__all__ = ["bar", "implementations", "pin", "register"]


def register(
    op: str,
    name: str,
    config: _registry.ConfigSource,
    *,
    condition: _registry.Condition | None = None,
    priority: int = _registry.ABOVE_TEMPLATES,
) -> _registry.Change:
    """Add an implementation: a config, which may be partial, or a function from (workload, gpu) to one.

    It applies where `condition(workload, gpu)` is true and the config is legal.
    """
    if not isinstance(name, str) or not name.strip():
        raise Refused(f"an implementation needs a name, not {name!r}.")
    if name in implementations(op):
        raise Refused(f"{op} already has an implementation named {name!r}. Undo that one, or take another name.")
    if not (callable(config) or isinstance(config, dict)):
        raise Refused(f"config is a dict, or a function from (workload, gpu) to one, not {config!r}.")
    if condition is not None and not callable(condition):
        raise Refused(f"condition is a function from (workload, gpu) to a truth value, not {condition!r}.")
    if type(priority) is not int:
        raise Refused(f"priority is a whole number, not {priority!r}.")
    source = config if callable(config) else dict(config)
    return _registry.make_change("register", op, _registry.Implementation(name, priority, source, condition))


def pin(op: str, name: str) -> _registry.Change:
    """Use this implementation wherever it applies, whatever the priorities and the log say."""
    return _registry.make_change("pin", op, _named(op, name))


def bar(op: str, name: str) -> _registry.Change:
    """Never choose this implementation. If it is a template, its logged configs are shut out too."""
    return _registry.make_change("bar", op, _named(op, name))


def implementations(op: str) -> dict[str, int]:
    """The priority level of each of the operator's implementations, by name, the highest first."""
    return {one.name: one.priority for one in _registry.implementations_of(_registry.checked_operator(op))}


def _named(op: str, name: str) -> _registry.Implementation:
    known = {one.name: one for one in _registry.implementations_of(_registry.checked_operator(op))}
    if not isinstance(name, str) or name not in known:
        raise Refused(unknown(f"{op} implementation", name, known))
    return known[name]
