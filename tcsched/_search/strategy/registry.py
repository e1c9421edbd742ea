"""Each operator's implementations: the templates, and what users have registered, pinned and barred."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from tcsched._base.errors import IllegalConfig, IllegalWorkload, Refused, unknown
from tcsched._cuda.gpus import Gpu
from tcsched._kernels.configs.complete import complete_config
from tcsched._kernels.templates.registry import TEMPLATES
from tcsched._runtime.kernel import Config
from tcsched._workloads.records import Workload
from tcsched._workloads.spec import OPERATORS

EVERY_OPERATOR = "*"
ABOVE_TEMPLATES = 30

Condition: TypeAlias = Callable[[Any, Any], object]
ConfigSource: TypeAlias = Mapping[str, Any] | Callable[[Any, Any], Mapping[str, Any]]


@dataclass(frozen=True, eq=False)
class Implementation:
    """A template with its whole space, or else a user's rule that gives one config."""

    name: str
    priority: int
    config: ConfigSource | None = None
    condition: Condition | None = None

    @property
    def is_template(self) -> bool:
        return self.config is None

    def why_not(self, workload: Workload, gpu: Gpu) -> str | None:
        if self.is_template:
            return TEMPLATES[self.name].why_not(workload, gpu)
        if self.condition is not None and not self.condition(workload, gpu):
            return "its condition does not hold."
        try:
            self.config_for(workload, gpu)
        except IllegalConfig as error:
            return str(error)
        return None

    def config_for(self, workload: Workload, gpu: Gpu) -> Config:
        """A user's config made complete, or a template's default."""
        given = self.config(workload, gpu) if callable(self.config) else self.config
        if given is None and not self.is_template:
            raise IllegalConfig("its function gave no config.")
        return complete_config(workload, gpu, {"template": self.name} if given is None else given)


@dataclass(frozen=True, eq=False)
class Change:
    """A registration, a pin or a bar. It holds until `undo()`, or to the end of a `with` block."""

    _kind: str
    _op: str
    _implementation: Implementation

    def undo(self) -> None:
        if self in _changes:
            _changes.remove(self)

    def __enter__(self) -> "Change":
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


_changes: list[Change] = []


def make_change(kind: str, op: str, implementation: Implementation) -> Change:
    _changes.append(change := Change(kind, op, implementation))
    return change


def checked_operator(op: object) -> str:
    if not isinstance(op, str) or (op not in OPERATORS and op != EVERY_OPERATOR):
        raise Refused(unknown("operator", op, [*OPERATORS, EVERY_OPERATOR]))
    return op


def implementations_of(op: str) -> list[Implementation]:
    """The highest priority first. Within a level, the latest registered comes first, and the templates last."""
    templates = [
        Implementation(name, template.priority)
        for name, template in TEMPLATES.items()
        if op == EVERY_OPERATOR or op in template.operators
    ]
    return sorted([*reversed(_changed("register", op)), *templates], key=lambda one: -one.priority)


@dataclass(frozen=True)
class Shortlist:
    """The implementations that apply to one workload, and why the others may not."""

    open: list[Implementation]  # the highest priority first
    closed: dict[str, str]
    pinned: str | None  # the name of the only open one, if a pin made it so

    def require_any(self, workload: Workload, gpu: Gpu) -> None:
        if not self.open:
            raise no_implementation(workload, gpu, self.closed)


def no_implementation(workload: Workload, gpu: Gpu, reasons: Mapping[str, str]) -> IllegalWorkload:
    listed = " ".join(f"{name}: {reason}" for name, reason in reasons.items())
    return IllegalWorkload(f"{workload.op}: no implementation applies on {gpu}. {listed}")


def shortlist(workload: Workload, gpu: Gpu) -> Shortlist:
    every = [
        replace(one, priority=TEMPLATES[one.name].priority_for(workload, gpu)) if one.is_template else one
        for one in implementations_of(workload.op)
        if not one.is_template or TEMPLATES[one.name].accepts(workload)
    ]
    every.sort(key=lambda one: -one.priority)
    barred = {one.name for one in _changed("bar", workload.op)}
    reasons = {one.name: "it is barred." if one.name in barred else one.why_not(workload, gpu) for one in every}
    # The latest pin that applies holds. So a model still builds where a pinned template lacks one of its layers.
    pinned = None
    for name in (one.name for one in reversed(_changed("pin", workload.op)) if one.name in reasons):
        if reasons[name] is None:
            pinned = name
            break
        reasons[name] = f"it is pinned, but {reasons[name]}"
    unpinned = {name for name, reason in reasons.items() if pinned and name != pinned and reason is None}
    reasons.update(dict.fromkeys(unpinned, f"{pinned} is pinned."))
    closed = {name: reason for name, reason in reasons.items() if reason}
    return Shortlist([one for one in every if one.name not in closed], closed, pinned)


def shortlist_under(template: str, workload: Workload, gpu: Gpu) -> Shortlist:
    """For an entrance that builds one template only: it, and the registered implementations that give its configs."""
    registered = [
        one
        for one in shortlist(workload, gpu).open
        if not one.is_template and one.config_for(workload, gpu)["template"] == template
    ]
    own = Implementation(template, TEMPLATES[template].priority)
    if reason := own.why_not(workload, gpu):
        return Shortlist([], {template: reason}, None)
    return Shortlist(sorted([*registered, own], key=lambda one: -one.priority), {}, None)


def _changed(kind: str, op: str) -> list[Implementation]:
    return [
        change._implementation
        for change in _changes
        if change._kind == kind and (op == change._op or EVERY_OPERATOR in (op, change._op))
    ]


def state() -> tuple[Change, ...]:
    """A key for caches of choices: it differs whenever the registry does."""
    return tuple(_changes)
