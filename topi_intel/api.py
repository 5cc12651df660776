"""The few calls that join the parts."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import tirx

from . import frontend
from .choices import Chooser, Tuned
from .choices.advice import suggest_half
from .dtypes import HALVES, kind_of
from .errors import Error
from .frontend.program import Part
from .graph.fusion.emitter import observing
from .graph.fusion.single import Epilogue, single_module
from .graph.fusion.wiring import kernel_name
from .graph.pipeline import to_functions
from .ir import KEEPS_TYPES, dtype_of, leaf_types
from .kernels import lookup
from .kernels.base import Config
from .kernels.function import Choice, apply_schedule
from .planning.linking import link
from .planning.lowering import Lowerer
from .planning.plan import make_plan, with_state
from .runtime import Device, Model, Plan, check_limits, find_device
from .runtime.plan import Port
from .runtime.programs import Builders
from .support.mapped import detached, mapping
from .support.processes import cores
from .target import KEY, MATRIX_ENGINES, Family, family_of
from .workloads import FLOATS, Workload

_MOST_LOWERERS = 3
PathLike = str | os.PathLike[str]


def _resolve(target: Any, device: Device | int | str | None) -> tuple[Family, Device | None]:
    """The family to compile for, and the device where one is named or needed."""
    if target is not None and device is None:
        return family_of(target), None
    found = find_device(device)
    return found.family if target is None else family_of(target), found


def _library_family(target: Any) -> tuple[Family, Device | None]:
    """As `_resolve`, except that reading schedules needs no device."""
    try:
        return _resolve(target, None)
    except Error:
        if target is not None:
            raise
        return family_of(KEY), None


def _chooser(family: Family, device: Device | None, tuning_log: PathLike | None, untuned: bool) -> Chooser:
    return Chooser(family, Tuned(family, device.identity if device else None, tuning_log, shipped=not untuned))


def _check_workload(workload: Workload) -> None:
    if not isinstance(workload, Workload):
        raise Error(f"expected a workload from topi_intel.workloads, not {type(workload).__name__}")


def _with_config(chooser: Chooser, workload: Workload, config: Config | Mapping[str, Any] | None) -> Chooser:
    if config is None:
        return chooser
    config = lookup.config_from_json(config) if isinstance(config, Mapping) else config
    if not isinstance(config, Config):
        raise Error(f"config must come from topi_intel.configs, not be a {type(config).__name__}")
    if reason := lookup.declines_config(workload, config, chooser.family):
        raise Error(f"{config} cannot run {workload}: {reason}; topi_intel.configs lists those that can")
    return dataclasses.replace(chooser, given={workload: lookup.template_of(config).fit(workload, config)})


def _for_one_kernel(chooser: Chooser, workload: Workload, config: Config | Mapping[str, Any] | None) -> Chooser:
    chooser = _with_config(chooser, workload, config)
    if chooser.cut(workload) != [workload]:
        raise Error(f"{workload} runs as its parts() here; schedule each of those, or give a config of one kernel")
    return chooser


def build_plan(
    network: frontend.Network,
    chooser: Chooser,
    precision: str = "float32",
    *,
    check: bool = False,
    builders: Builders | None = None,
) -> Plan:
    """The plan of an imported network. `builders` get each kernel as soon as it exists."""
    # The driver is the slower half, so its processes get the spare cores first.
    helpers = min(cores() - 1 - (builders.count if builders else 0), _MOST_LOWERERS)
    lowerer = Lowerer(chooser.family, check=check, helpers=helpers, on_source=builders.offer if builders else None)

    def functions(module: tvm.IRModule) -> tvm.IRModule:
        # Only XMX gains from activations in bfloat16. Elsewhere they stay float32, and the weights alone are narrow.
        if precision != "float32" or not (network.in_bfloat16 and MATRIX_ENGINES in chooser.family.features):
            return to_functions(chooser, precision)(module)
        module = module.clone()
        module["main"] = module["main"].with_attr(KEEPS_TYPES, True)
        return to_functions(chooser, "bfloat16")(module)

    def part_plan(part: Part, on_host: list[int]) -> Plan:
        module = functions(part.module)
        main = module["main"]
        inputs, outputs = ([("", dtype_of(x)) for x in each] for each in (main.params, leaf_types(main.body.body.ty)))
        return make_plan(module, lowerer, inputs, outputs, part.needs, on_host)

    def whole_plan(form: frontend.Network) -> Plan:
        plan = linked_plan(form)
        return dataclasses.replace(plan, constants={index: detached(each) for index, each in plan.constants.items()})

    def linked_plan(form: frontend.Network) -> Plan:
        if form.program is not None:
            # A program's state may hold indices too, so with state the device tests them all.
            compile_part = (lambda part, _: part_plan(part, [])) if form.state else part_plan
            return with_state(link(form.program, chooser.family.target, compile_part), form.state)
        inputs, outputs = ([(port.name, port.dtype) for port in ports] for ports in (form.inputs, form.outputs))
        on_host = sorted(set(range(len(inputs))) - {position for position, _ in form.state})
        return with_state(make_plan(functions(form.module), lowerer, inputs, outputs, form.needs, on_host), form.state)

    with contextlib.closing(lowerer), observing(lowerer.begin):
        plan, fallbacks = whole_plan(network), []
        for form in network.fallbacks:
            with contextlib.suppress(Error):  # The first plan's refusal of those sizes then stands.
                fallbacks.append(whole_plan(form))
    types = [each.input.stored for each in plan.state]
    fallbacks = [each for each in fallbacks if [state.input.stored for state in each.state] == types]
    return dataclasses.replace(plan, fallbacks=tuple(fallbacks))


def workload_plan(
    workload: Workload,
    chooser: Chooser,
    epilogue: Epilogue | None = None,
    weights: Mapping[str, np.ndarray] | None = None,
    *,
    check: bool = False,
) -> Plan:
    """The plan of one operator on plain arrays. Given `weights`, those of them that get packed are constants."""
    module = single_module(workload, chooser, epilogue, weights)
    main = module["main"]
    inputs = [(str(param.name), str(param.ty.dtype)) for param in main.params]
    outputs = [(slot.name, dtype_of(ty)) for slot, ty in zip(workload.results, leaf_types(main.ret_ty), strict=True)]
    return make_plan(module, Lowerer(chooser.family, check=check), inputs, outputs)


def _with_float32_ports(plan: Plan) -> Plan:
    def widened(ports: Sequence[Port]) -> tuple[Port, ...]:
        return tuple(dataclasses.replace(p, dtype="float32") if p.dtype in HALVES else p for p in ports)

    return dataclasses.replace(plan, inputs=widened(plan.inputs), outputs=widened(plan.outputs))


def compile(
    source: Any,
    *,
    target: Any = None,
    device: Device | int | str | None = None,
    input_shapes: Mapping[str, Sequence[int | None]] | None = None,
    dimensions: Mapping[str, int] | None = None,
    params: Any = None,
    state: Mapping[str, str] | None = None,
    precision: str = "float32",
    tuning_log: PathLike | None = None,
    config: Config | Mapping[str, Any] | None = None,
    epilogue: Epilogue | None = None,
    untuned: bool = False,
    check: bool = False,
    builders: Builders | None = None,
) -> Model:
    """`topi_intel.compile`, without the cache of whole models."""
    if precision not in FLOATS:
        raise Error(f"precision must be float32, float16 or bfloat16, not {precision!r}")
    family, found = _resolve(target, device)
    chooser = _chooser(family, found, tuning_log, untuned)
    if isinstance(source, Workload):
        if input_shapes is not None or dimensions is not None:
            raise Error("a workload holds its own shapes; leave out input_shapes and dimensions")
        if state is not None:
            raise Error("a workload has no state; leave it out")
        workload = source.at_precision(precision)
        plan = workload_plan(workload, _with_config(chooser, workload, config), epilogue, check=check)
        plan = plan if workload == source else _with_float32_ports(plan)
    elif config is not None or epilogue is not None:
        raise Error("config and epilogue apply to a single workload, not to a network")
    else:
        with mapping():
            network = frontend.load(source, input_shapes, dimensions, params, state)
            plan = build_plan(network, chooser, precision, check=check, builders=builders)
    origins = [(Workload.from_json(kernel.workload), kernel.origin) for kernel in plan.kernels if kernel.workload]
    # The copies around a single workload are not what its user tuned.
    chooser.report(pair for pair in origins if not isinstance(source, Workload) or (pair[0] == source and not config))
    if found is not None:
        check_limits(plan, found)
        suggest_half(found, family, (workload for workload, _ in origins))
    return Model(plan, found)


def configs(workload: Workload, target: Any = None) -> list[Config]:
    """Every config in the workload's search space, the chosen one first."""
    _check_workload(workload)
    family, device = _library_family(target)
    chosen = _chooser(family, device, None, False).choose(workload).config
    return list(dict.fromkeys([chosen, *lookup.space(workload, family)]))


def declined(workload: Workload) -> dict[str, str]:
    """The templates of the workload's operator that do not take it, each with its reason."""
    _check_workload(workload)
    return {template.name: reason for template, reason in lookup.candidates(workload).items() if reason}


def schedule(
    workload: Workload,
    config: Config | Mapping[str, Any] | None = None,
    epilogue: Epilogue | None = None,
    target: Any = None,
) -> tirx.PrimFunc:
    """The workload as a scheduled function of its data, its weights and its result, each in its template's layout."""
    _check_workload(workload)
    if 0 in (*workload.slots[0].shape, *workload.output):
        raise Error(f"{workload} has no data to move, so there is nothing to schedule; topi_intel.compile runs it")
    family, device = _library_family(target)
    module = single_module(workload, _for_one_kernel(_chooser(family, device, None, False), workload, config), epilogue)
    choices = ((func, Choice.of(func)) for func in module.functions.values() if isinstance(func, tirx.PrimFunc))
    func, choice = next((func, choice) for func, choice in choices if choice is not None and not choice.copies)
    func = apply_schedule(func, choice, family)
    # A module holds each symbol once, and `main` is usually taken by the user's Relax function.
    return func.with_attr("global_symbol", f"{kernel_name(choice)}_{tvm_ffi.structural_hash(func) % 16**6:06x}")


def pack_weights(
    workload: Workload, weight: Any, config: Config | Mapping[str, Any] | None = None, target: Any = None
) -> np.ndarray:
    """Plain weights in the layout that the function from `schedule`, with the same config and target, reads."""
    _check_workload(workload)
    if "weight" not in workload.inputs:
        raise Error(f"{type(workload).__name__} has no weights")
    array, shape = np.asarray(weight), workload.inputs["weight"]
    if array.shape != shape or kind_of(array.dtype) not in "fiu":
        raise Error(f"the weights must be real numbers of shape {shape}, not {array.dtype} of shape {array.shape}")
    family, device = _library_family(target)
    chosen = _for_one_kernel(_chooser(family, device, None, False), workload, config).choose(workload).config
    array = array.astype(workload.input_dtype("weight"))
    return np.ascontiguousarray(lookup.template_of(chosen).pack(workload, chosen, "weight", array))
