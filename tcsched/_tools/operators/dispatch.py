"""One call of an operator. A repeat call looks up its plan, checks the addresses, and launches."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from tcsched._base.errors import Refused
from tcsched._cuda.tensors.frameworks import FRAMEWORK_OF_TYPE, framework_of
from tcsched._cuda.tensors.layout import Layout
from tcsched._cuda.tensors.view import EXPORT_ERRORS, View, read_view, require_writable
from tcsched._runtime.arguments import ALIGNMENT
from tcsched._runtime.gpu import Device, open_device
from tcsched._search.strategy.registry import state as registry_state
from tcsched._tools.operators.plan import Options, Plan, check_devices, make_plan
from tcsched._tools.operators.shapes import NeedsCopy
from tcsched._tvm.faults import abandon_gpu_tensors

MOST_PLANS = 4096
PLANS: OrderedDict[tuple[Any, ...], Plan] = OrderedDict()  # the oldest goes first, so that a hit costs nothing


def dispatch(options: tuple[Any, ...], tensors: Sequence[Any], copy: bool) -> Any:
    """`options` has the fields of Options, and `tensors` follows its family's, with None for those not given."""
    try:
        try:
            return _run(options, tensors)
        except NeedsCopy as need:
            if not copy:
                raise
            first_need = need
        return _run_on_copy(Options(*options), tensors, first_need)
    except RuntimeError:
        if (gpu := _gpu_where_frees_abort(read_view(options[0].tensors[0], tensors[0]))) and gpu.has_faulted():
            abandon_gpu_tensors()
        raise


def _gpu_where_frees_abort(x: View) -> Device | None:
    return open_device(x.layout.gpu) if x.framework.aborts_if_a_free_fails and x.layout.gpu is not None else None


def _before_freeing_copies(x: View) -> None:
    if gpu := _gpu_where_frees_abort(x):
        gpu.check_frees()


def _run(options: tuple[Any, ...], tensors: Sequence[Any]) -> Any:
    """A view costs a microsecond, so a repeat call takes only each tensor's address and the key of its layout."""
    family, x, out = options[0], tensors[0], tensors[-1]
    framework = FRAMEWORK_OF_TYPE.get(kind := type(x)) or framework_of(family.tensors[0], x)
    key = [options, framework, registry_state()]
    inspected = []  # of each tensor that was given
    try:
        for tensor in tensors:
            if tensor is None:
                key.append(None)
                continue
            if type(tensor) is not kind and FRAMEWORK_OF_TYPE.get(type(tensor)) is not framework:
                _checked_views(Options(*options), tensors)  # it refuses another framework's, and learns a subclass
            inspected.append(found := framework.inspect(tensor))
            key.append(found[1])
    except EXPORT_ERRORS:
        _checked_views(Options(*options), tensors)  # it refuses the tensor by name
        raise
    try:
        plan = PLANS.get(tuple(key))
    except TypeError:
        raise Refused(f"an option is of a wrong type: {options[1:]!r}.") from None
    if plan is None:
        named = Options(*options)
        views = _checked_views(named, tensors)
        layouts = {name: view.layout for name, view in views.items()}
        call = family.check(named, layouts, framework)
        if call.zeros and 0 not in call.out_shape:
            dtype = call.workload.dtype
            zeros = {name: shape and framework.zeros(x, shape, dtype) for name, shape in call.zeros.items()}
            result = _run(options, list(map(zeros.get, family.tensors, tensors)))
            _before_freeing_copies(views[family.tensors[0]])
            return result
        plan = PLANS[tuple(key)] = make_plan(call, named, framework, layouts)
        if len(PLANS) > MOST_PLANS:
            PLANS.popitem(last=False)

    if out is not None:
        result, out_address = out, inspected[-1][0]
    elif plan.out_axes and not framework.can_permute:
        raise NeedsCopy("x", f"is a permuted view, and {framework.name} cannot give the output as one")
    else:
        result = plan.allocate(x)
        out_address = framework.address(result)
    if plan.launch:
        arguments = _kernel_addresses(plan, inspected, out_address)
        stream = framework.stream(plan.device.info.ordinal) if plan.device else None
        if plan.workspace_bytes:
            workspace = framework.workspace(x, plan.workspace_bytes, stream)
            arguments.append(framework.address(workspace))
        plan.launch(arguments, stream, plan.extents)
        if not framework.has_streams and plan.device:
            plan.device.synchronize(stream)
    return framework.permuted(result, plan.out_axes) if plan.out_axes and out is None else result


def _kernel_addresses(plan: Plan, inspected: list[tuple[int, Any, Any]], out: int) -> list[int]:
    """The inputs' addresses, then the output's. Each tensor is contiguous by now, so ranges that meet do overlap."""
    if out % ALIGNMENT:
        raise _misaligned("out", out)
    arguments, out_end = [], out + plan.out_bytes
    for name, index, nbytes in plan.inputs:
        address = inspected[index][0]
        if address % ALIGNMENT:
            raise _misaligned(name, address)
        if address < out_end and out < address + nbytes:
            raise NeedsCopy("out", f"overlaps {name}")
        if not (address and out):
            raise Refused(f"{'out' if address else name} has no memory behind it.")
        arguments.append(address)
    arguments.append(out)
    return arguments


def _misaligned(name: str, address: int) -> NeedsCopy:
    return NeedsCopy(name, f"starts {address % ALIGNMENT} bytes past a multiple of {ALIGNMENT}, so it is misaligned")


def _run_on_copy(options: Options, tensors: Sequence[Any], need: NeedsCopy) -> Any:
    """Run again with a copy of the tensor that needs one, and so on for each that cannot be used in place."""
    views, tensors, out, name = _checked_views(options, tensors), list(tensors), tensors[-1], need.name
    x = views[options.family.tensors[0]]
    copied: list[tuple[str, Any]] = []
    while (name, need.shape) not in copied:
        copied.append((name, need.shape))
        if name == "out":
            tensors[-1] = None
            options = options._replace(out_dtype=options.out_dtype or views["out"].layout.dtype)
        else:
            tensors[options.family.tensors.index(name)] = views[name].contiguous_copy(need.shape)
        try:
            result = _run(options, tensors)
        except NeedsCopy as next_need:
            # A residual must lie as x does, and a copy of either is in plain order.
            need = next_need
            name = "x" if need.name == "residual" and "residual" in dict(copied) else need.name
            continue
        if "out" in dict(copied):
            x.framework.assign(out, result)
        _before_freeing_copies(x)
        return result if out is None else out
    raise Refused(f"even {x.framework.name}'s copy of {name} {need.why}.")


def _checked_views(options: Options, tensors: Sequence[Any]) -> dict[str, View]:
    """Of the tensors that were given, by name. A plan's key fixes all that is checked here."""
    family = options.family
    views = {
        name: read_view(name, tensor)
        for name, tensor in zip(family.tensors, tensors, strict=True)
        if tensor is not None or name in family.tensors[: family.required]
    }
    check_devices(options.device, views)
    if "out" in views:
        require_writable("out", views["out"])
        _require_no_self_overlap(views["out"].layout)
    return views


def _require_no_self_overlap(out: Layout) -> None:
    """Each stride must pass all that the smaller ones reach, or two outputs may share an address."""
    reach = 0
    for stride, extent in sorted(zip(map(abs, out.strides), out.shape, strict=True)):
        if extent > 1 and stride <= reach and out.nbytes:
            raise Refused(
                f"out may overlap itself: its shape is {list(out.shape)} and its strides {list(out.strides)}."
            )
        reach += stride * (extent - 1)
