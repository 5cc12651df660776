"""The schedule library, as a TVM user reaches it: one workload, its function, and definitions to schedule oneself."""

import numpy as np
import pytest
import tvm
from tvm import relax, s_tir, te, tirx

import topi_intel
from tests.support.models import normal
from tests.support.samples import reference
from tests.support.tvm_build import assert_close, module_of
from tests.support.tvm_vm import Machine
from topi_intel import compute
from topi_intel.workloads import Conv2d, Dense, GlobalPool, Matmul, Pool2d, Softmax

CONV = Conv2d((1, 20, 6, 6), (24, 20, 3, 3), padding=1)


def arrays(workload):
    return {name: normal(*shape) for name, shape in workload.inputs.items()}


def calling(workload, func, weight):
    """A user's module around a scheduled function, which it gives packed data where the function has five axes."""

    def body(builder, data):
        first, _, last = func.params
        data = builder.emit_te(compute.pack, data) if len(first.shape) == 5 else data
        result_type = relax.TensorType(list(map(int, last.shape)), "float32")
        result = builder.emit(relax.call_tir(builder.add_func(func, "mine"), [data, relax.const(weight)], result_type))
        return builder.emit_te(compute.unpack, result, workload.output[1]) if len(last.shape) == 5 else result

    return module_of(main=([workload.data], body))


def test_a_given_config_with_an_epilogue():
    config, inputs = topi_intel.configs(CONV)[-1], arrays(CONV)
    model = topi_intel.compile(CONV, config=config, epilogue=lambda x: tirx.max(x, x * 0.1))
    expected = reference(CONV, inputs)
    assert_close(model.run(inputs)[0], np.maximum(expected, 0.1 * expected))
    assert config.to_json() in [kernel.config for kernel in model.kernels]


@pytest.mark.parametrize(
    "workload, config",
    [
        (CONV, None),
        (Conv2d((1, 3, 6, 6), (20, 3, 3, 3)), None),
        (Conv2d((1, 32, 4, 4), (32, 32, 3, 3), padding=1), {"template": "conv2d_winograd", "pixels": 2}),
        (Dense((3, 20), (40, 20)), {"template": "dense", "blocks": 2}),
        (Matmul((3, 20), (20, 18)), None),
    ],
)
def test_scheduled_function_in_a_users_module(host, workload, config):  # noqa: F811
    inputs = arrays(workload)
    func = topi_intel.schedule(workload, config, epilogue=tirx.abs, target="intel/xe-lp")
    weight = topi_intel.pack_weights(workload, inputs["weight"], config, target="intel/xe-lp")
    machine = Machine(calling(workload, func, weight), host, "intel/xe-lp")
    assert_close(machine(inputs["data"])[0], np.abs(reference(workload, inputs)))
    assert "intel_reqd_sub_group_size" in machine.uses(str(func.attrs["global_symbol"]))[0]


def test_scheduled_function_through_compile():
    inputs = arrays(CONV)
    module = calling(CONV, topi_intel.schedule(CONV), topi_intel.pack_weights(CONV, inputs["weight"]))
    assert_close(topi_intel.compile(module).run(inputs["data"])[0], reference(CONV, inputs))


def test_pack_weights_refuses_what_does_not_fit():
    with pytest.raises(topi_intel.Error, match=r"\(24, 20, 3, 3\)"):
        topi_intel.pack_weights(CONV, normal(20, 24, 3, 3))
    with pytest.raises(topi_intel.Error, match="no weights"):
        topi_intel.pack_weights(Softmax((2, 3)), normal(3))


def test_a_users_own_schedule_is_kept_and_gets_block_reads(intel_device):
    x = te.placeholder((4, 16), "float32", "x")
    sch = s_tir.Schedule(te.create_prim_func([x, te.compute(x.shape, lambda i, j: x[i, j] * 2, name="twice")]))
    row, lane = sch.get_loops(sch.get_sblock("twice"))
    sch.bind(row, "blockIdx.x")
    sch.bind(lane, "threadIdx.x")
    model = topi_intel.compile(sch.mod["main"], device=intel_device)
    (kernel,) = model.kernels
    assert (kernel.global_size, kernel.local_size) == ((64,), (16,))
    assert "intel_sub_group_block_read" in kernel.source
    np.testing.assert_array_equal(model.run({"x": normal(4, 16)})[0], 2 * normal(4, 16))
    plain = topi_intel.compile(sch.mod["main"].with_attr("topi_intel.block_io", False), device=intel_device)
    assert "block_read" not in plain.kernels[0].source


def test_a_function_that_cannot_be_called_is_refused():
    x = te.placeholder((tirx.Var("n", "int32"),), "float32")
    with pytest.raises(topi_intel.Error, match="static shape"):
        topi_intel.compile(te.create_prim_func([x, te.compute(x.shape, lambda i: x[i])]))
    x = te.placeholder((4,), "float32")
    with pytest.raises(topi_intel.Error, match="followed by"):
        topi_intel.compile(te.create_prim_func([te.compute(x.shape, lambda i: x[i]), x]))


def test_declined_gives_reasons():
    strided = Conv2d((1, 32, 8, 8), (32, 32, 3, 3), stride=3)
    reasons = topi_intel.declined(strided)
    assert "stride 1" in reasons["conv2d_winograd"] and "conv2d_pixels" not in reasons
    with pytest.raises(topi_intel.Error, match="conv2d_winograd declines: .*stride 1"):
        topi_intel.schedule(strided, {"template": "conv2d_winograd"})


def packed(define):
    return lambda workload, data, *rest: compute.unpack(define(workload, compute.pack(data), *rest), workload.output[1])


@pytest.mark.parametrize(
    "workload, define",
    [
        (CONV, packed(lambda conv, data, weight: compute.conv2d(conv, data, compute.pack_conv2d_weights(weight)))),
        (Dense((3, 20), (5, 20)), compute.dense),
        (Pool2d((1, 20, 5, 5), 3, "avg", stride=2, padding=1), packed(compute.pool2d)),
        (GlobalPool((1, 20, 3, 3), "max"), packed(compute.global_pool)),
        (Softmax((3, 20)), compute.softmax),
    ],
)
def test_definitions_need_no_template(workload, define):
    tensors = [te.placeholder(shape, "float32", name) for name, shape in workload.inputs.items()]
    built = tvm.compile(te.create_prim_func([*tensors, define(workload, *tensors)]), "llvm")
    inputs, result = arrays(workload), tvm.runtime.tensor(np.full(workload.output, np.nan, "float32"))
    built(*map(tvm.runtime.tensor, inputs.values()), result)
    assert_close(result.numpy(), reference(workload, inputs))


def test_definitions_refuse_the_wrong_layout():
    with pytest.raises(topi_intel.Error, match="compute.pack"):
        compute.pool2d(Pool2d((1, 20, 5, 5), 3), te.placeholder((1, 20, 5, 5), "float32"))
