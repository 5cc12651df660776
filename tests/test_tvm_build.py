"""The backend inside `tvm.compile`, run on TVM's virtual machine."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest
import tvm
from tvm import relax, tirx
from tvm.relax.frontend import nn
from tvm.relax.frontend.onnx import from_onnx

import topi_intel
from tests.support.models import ints, make_model, node, normal, reference
from tests.support.samples import reference as expected_of
from tests.support.tvm_build import assert_close, module_of
from tests.support.tvm_vm import PIPELINES, Machine
from topi_intel import passes
from topi_intel.choices.log import append
from topi_intel.choices.records import Record
from topi_intel.target import FAMILIES
from topi_intel.workloads import Conv2d
from topi_intel.workloads.pooling import Pool2d

CONV = Conv2d((1, 16, 5, 5), (16, 16, 3, 3), padding=1)
DATA, WEIGHT = normal(*CONV.data), normal(*CONV.weight)
CONV_RELU = np.maximum(expected_of(CONV, {"data": DATA, "weight": WEIGHT}), 0)


def conv_relu(_builder, data):
    return relax.op.nn.relu(relax.op.nn.conv2d(data, relax.const(WEIGHT), padding=(1, 1)))


def python(script):
    result = subprocess.run([sys.executable, "-W", "error::UserWarning", "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def onnx_network():
    weights = dict(
        first=normal(20, 3, 3, 3), bias=normal(20), second=normal(8, 20, 1, 1), last=normal(5, 8),
        pads=ints(0, 0, 1, 0, 0, 0, 1, 2), low=np.float32(0), high=np.float32(6),
    )  # fmt: skip
    nodes = [
        node("Conv", ["x", "first", "bias"], ["a"], auto_pad="SAME_UPPER", strides=[2, 2]),
        node("Clip", ["a", "low", "high"], ["b"]),
        node("Pad", ["b", "pads"], ["c"]),
        node("Conv", ["c", "second"], ["d"]),
        node("GlobalAveragePool", ["d"], ["e"]),
        node("Flatten", ["e"], ["f"]),
        node("Gemm", ["f", "last"], ["y"], transB=1),
    ]
    feeds = {"x": normal(1, 3, 8, 8)}
    return make_model(nodes, feeds, weights), feeds


def test_onnx_frontend_fuses_its_opaque_pad_and_clip(host):
    model, feeds = onnx_network()
    machine = Machine(from_onnx(model), host)
    assert_close(machine(feeds["x"])[0], reference(model, feeds)[0])
    kinds = sorted(name.split("_")[0] for name in machine.sources)
    assert [kind for kind in kinds if kind != "unpack"] == ["conv2d", "conv2d", "dense", "global"]
    assert all("intel_sub_group_block_write" in source for source in machine.uses("conv2d"))


def test_onnx_weights_as_parameters(host):
    feeds, weights = {"x": DATA}, {"w": WEIGHT, "b": normal(16)}
    model = make_model([node("Conv", ["x", "w", "b"], ["a"], pads=[1] * 4), node("Relu", ["a"], ["y"])], feeds, weights)
    module, params = relax.frontend.detach_params(from_onnx(model, keep_params_in_input=True))
    assert module["main"].attrs["num_input"] == 1
    machine = Machine(module, host)
    assert_close(machine(DATA, *(param.numpy() for param in params["main"]))[0], reference(model, feeds)[0])
    assert machine.uses("conv2d") and machine.uses("pack_weights")


def test_nn_frontend(host):
    class Network(nn.Module):
        def __init__(self):
            self.linear = nn.Linear(20, 24)

        def forward(self, x):
            return nn.softmax(nn.silu(self.linear(x)), axis=-1)

    module, names = Network().export_tvm({"forward": {"x": nn.spec.Tensor((3, 20), "float32")}})
    assert [name for name, _ in names] == ["linear.weight", "linear.bias"]
    x, weight, bias = normal(3, 20), normal(24, 20), normal(24)
    machine = Machine(module, host)
    z = x @ weight.T + bias
    powers = np.exp(z / (1 + np.exp(-z)))
    assert_close(machine(x, weight, bias, function="forward")[0], powers / powers.sum(1, keepdims=True))
    assert machine.uses("dense") and machine.uses("softmax")


@pytest.mark.slow
@pytest.mark.torch
@pytest.mark.parametrize("as_parameters", [False, True])
def test_torch_export(host, as_parameters):
    torch = pytest.importorskip("torch")
    from tvm.relax.frontend.torch import from_exported_program

    torch.manual_seed(0)
    layers = torch.nn
    network = layers.Sequential(
        layers.Conv2d(3, 24, 3, padding=1), layers.BatchNorm2d(24), layers.ReLU6(), layers.MaxPool2d(2),
        layers.Conv2d(24, 24, 3, groups=24), layers.Hardswish(), layers.AdaptiveAvgPool2d(1), layers.Flatten(),
        layers.Linear(24, 10),
    )  # fmt: skip
    x = torch.randn(2, 3, 12, 12)
    network(3 * x + 1)  # Gives BatchNorm statistics other than 0 and 1.
    program = torch.export.export(network.eval(), (x,))
    module, params = relax.frontend.detach_params(from_exported_program(program, keep_params_as_input=as_parameters))
    machine = Machine(module, host)
    weights = [param.numpy() for param in params.get("main", ())]
    assert_close(machine(x.numpy(), *weights)[0], network(x).detach().numpy())
    for template in ("conv2d_first", "pool2d", "conv2d_lanewise", "global_pool", "dense"):
        assert machine.uses(template), list(machine.sources)


@pytest.mark.parametrize("target", FAMILIES)
def test_family_targets(host, target):
    machine = Machine(module_of(main=([CONV.data], conv_relu)), host, target)
    assert_close(machine(DATA)[0], CONV_RELU)
    (source,) = machine.uses("conv2d")
    assert ("intel_reqd_sub_group_size(16)" in source) == (target != "intel/portable")


def test_functions_call_each_other(host):
    def twice(builder, x):
        return relax.Tuple([relax.op.add(builder.get().get_global_var("layer")(x), x), x])

    machine = Machine(module_of(layer=([CONV.data], conv_relu), main=([CONV.data], twice)), host)
    assert_close(machine(DATA, function="layer")[0], CONV_RELU)
    total, same = machine(DATA)
    assert_close(total, CONV_RELU + DATA)
    np.testing.assert_array_equal(same, DATA)


def test_symbolic_batch(host):
    def network(builder, data):
        features = relax.op.mean(conv_relu(builder, data), axis=[2, 3])
        return relax.op.nn.softmax(relax.op.matmul(features, relax.const(normal(16, 7) / 8)))

    machine = Machine(module_of(main=([(tirx.Var("n", "int64"), *CONV.data[1:])], network)), host)
    for batch in (1, 3):
        conv = Conv2d((batch, *CONV.data[1:]), CONV.weight, padding=1)
        data = normal(*conv.data)
        features = np.maximum(expected_of(conv, {"data": data, "weight": WEIGHT}), 0).mean((2, 3))
        powers = np.exp(features @ normal(16, 7) / 8)
        assert_close(machine(data)[0], powers / powers.sum(1, keepdims=True))
    assert "intel_sub_group_block_read" in machine.uses("conv2d")[0] and machine.uses("dense")


def test_symbolic_sizes_that_no_shape_holds_alone(host):
    """The pool's result is (h - 1) // 2 high, and the layer after it takes all its pixels as rows."""

    def network(builder, data):
        pooled = builder.emit(relax.op.nn.max_pool2d(conv_relu(builder, data), (3, 1), (2, 1)))
        return relax.op.matmul(relax.op.reshape(pooled, (-1, 16)), relax.const(normal(16, 7)))

    shape = (1, CONV.data[1], tirx.Var("h", "int64"), tirx.Var("w", "int64"))
    module = module_of(main=([shape], network))
    machine, model = Machine(module, host), topi_intel.compile(module)
    for size in (3, 1), (12, 9):
        conv = Conv2d((1, CONV.data[1], *size), CONV.weight, padding=1)
        data = normal(*conv.data)
        features = np.maximum(expected_of(conv, {"data": data, "weight": WEIGHT}), 0)
        expected = Pool2d(features.shape, (3, 1), stride=(2, 1)).reference(features).reshape(-1, 16) @ normal(16, 7)
        assert_close(machine(data)[0], expected)
        assert_close(model.run([data])[0], expected)


def test_branches(host):
    def branch(builder, condition, data):
        packed = builder.emit(relax.op.nn.max_pool2d(data, (1, 1)))
        return relax.op.negative(relax.If(condition, conv_relu(builder, packed), relax.op.abs(packed)))

    machine = Machine(module_of(main=([relax.TensorType((), "bool"), CONV.data], branch)), host)
    assert_close(machine(np.array(True), DATA)[0], -CONV_RELU)
    assert_close(machine(np.array(False), DATA)[0], -np.abs(DATA))
    assert "intel_sub_group_block_read" in machine.uses("conv2d")[0]


def test_no_read_is_moved_past_a_write(host):
    @tvm.register_global_func("tests.clear", override=True)
    def clear(tensor):
        tensor.copyfrom(np.zeros(tensor.shape, "float32"))

    builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType(CONV.data, "float32"))
    with builder.function("main", [x], pure=False):
        before = builder.emit(conv_relu(builder, x))
        builder.emit(relax.Call(relax.ExternFunc("tests.clear"), [x], ty_args=[relax.TupleType([])]))
        builder.emit_func_output(builder.emit(before + conv_relu(builder, x)))
    assert_close(Machine(builder.get(), host)(DATA)[0], CONV_RELU)


def test_operators_without_a_template(host):
    def others(builder, x):
        normed = relax.op.nn.layer_norm(x, relax.const(np.ones(40, "float32")), relax.const(normal(40)), axes=[-1])
        return relax.Tuple([normed, relax.op.cumsum(x, axis=1), relax.op.sort(x), relax.op.argmax(x, axis=1)])

    x = normal(3, 40)
    normed, sums, ordered, largest = Machine(module_of(main=([x.shape], others)), host)(x)
    assert_close(normed, (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5) + normal(40))
    assert_close(sums, x.cumsum(1))
    np.testing.assert_array_equal(ordered, np.sort(x))
    np.testing.assert_array_equal(largest, x.argmax(1))


def test_sampling(host):
    def sample(builder, chances, uniform):
        return relax.op.multinomial_from_uniform(chances, uniform, relax.const(np.arange(3).reshape(3, 1), "int64"))

    chances, uniform = np.full((3, 200), 1 / 200, "float32"), np.array([[0.0125], [0.5025], [0.9925]], "float32")
    (drawn,) = Machine(module_of(main=([chances.shape, uniform.shape], sample)), host)(chances, uniform)
    assert drawn.ravel().tolist() == [2, 100, 198]


def test_log_applies(host, tmp_path):
    chosen, *others = topi_intel.configs(CONV, "intel/gen9")
    config = next(other for other in others if other.template != chosen.template)
    append(tmp_path / "net.jsonl", [Record("some GPU", "intel/gen9", CONV, config, seconds=1e-6)])
    module = module_of(main=([CONV.data], conv_relu))
    with topi_intel.use_log(tmp_path / "net.jsonl"):
        machine = Machine(module, host, "intel/gen9")
        assert config.template in passes.DefineKernels("intel/gen9")(passes.Legalize("intel/gen9")(module)).script()
    assert machine.uses(config.template)
    assert_close(machine(DATA)[0], CONV_RELU)
    assert config.template not in passes.DefineKernels("intel/gen9")(module).script()


def test_passes_one_by_one(host):
    target, module = "intel/xe-lp", module_of(main=([CONV.data], conv_relu))
    for step in (passes.Simplify(), passes.Legalize(target), passes.DefineKernels(target)):
        module = step(module)
    assert "threadIdx" not in module.script()
    module = passes.ApplySchedules(target)(module)
    assert "threadIdx" in module.script()
    machine = Machine(module, host, target, relax_pipeline="default_build")
    assert_close(machine(DATA)[0], CONV_RELU)
    assert "intel_sub_group_block_read" in machine.uses("conv2d")[0]


def test_tir_passes_one_by_one():
    module = tvm.IRModule({"main": topi_intel.schedule(CONV, target="intel/gen9")})
    lowered = passes.LowerToKernels("intel/gen9")(module)
    assert "sub_group_broadcast" in lowered.script() and "ti_read_float32" in lowered.script()
    assert "ti_read_float32" not in passes.LowerToKernels("intel/gen9", block_io=False)(module).script()
    kernels = tirx.transform.Filter(lambda func: "tirx.kernel_launch_params" in func.attrs)
    generate = tvm.get_global_func("target.build.opencl")
    source = generate(kernels(passes.AttachPrelude()(lowered)), tvm.target.Target("intel/gen9")).inspect_source()
    assert "intel_reqd_sub_group_size(16)" in source


def test_export_library(tmp_path):
    executable = tvm.compile(module_of(main=([CONV.data], conv_relu)), "intel_graphics", **PIPELINES)
    executable.export_library(str(tmp_path / "net.so"))
    content = (tmp_path / "net.so").read_bytes()
    assert content.startswith(b"\x7fELF") and b"intel_sub_group_block_read" in content


def test_pipelines_refuse_another_target():
    with pytest.raises(topi_intel.Error, match="intel/gen9"):
        tvm.compile(module_of(main=([CONV.data], conv_relu)), "vulkan", **PIPELINES)


def test_the_tir_pipeline_need_not_be_named(host):
    module = module_of(main=([(1, 10)], lambda _, x: relax.op.nn.softmax(x)))
    (result,) = Machine(module, host, tir_pipeline="default")(x := normal(1, 10))
    assert_close(result, np.exp(x) / np.exp(x).sum())


def test_a_plain_build_gets_the_lowering_or_an_error():
    """As MetaSchedule's builder makes it."""
    func = topi_intel.schedule(CONV, target="intel_graphics")
    assert "intel_reqd_sub_group_size(16)" in tirx.build(func, "intel_graphics").imports[0].inspect_source()
    with pytest.raises(topi_intel.Error, match="tir_pipeline"):
        tirx.build(func, "opencl")


def test_importing_tvm_loads_little_and_registers_all():
    script = """
import json, sys, tvm
keys = list(map(str, tvm.target.Target("intel/xe2").keys))
print(json.dumps([keys, [name for name in sys.modules if name.startswith(("topi_intel", "pyopencl", "onnx"))]]))
"""
    keys, modules = json.loads(python(script))
    assert "intel_graphics" in keys
    assert sorted(modules) == ["topi_intel", "topi_intel.errors", "topi_intel.register", "topi_intel.target"]


@pytest.mark.parametrize("first", ["topi_intel.passes", pytest.param("topi_intel.register", marks=pytest.mark.slow)])
def test_importing_the_package_first(first):
    script = (
        f"import {first}, tvm.relax; tvm.relax.get_pipeline('intel_graphics'); print(tvm.target.Target('intel/gen9'))"
    )
    assert "intel_graphics" in python(script)


@pytest.mark.slow
def test_other_targets_are_unchanged():
    script = """
import importlib.metadata
{before}
import tvm
from tvm import relax
{after}
builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType((8, 64), "float32"))
with builder.function("main", [x]):
    builder.emit_func_output(builder.emit(relax.op.nn.softmax(x)))  # One function: several come in no fixed order.
print("intel_graphics" in tvm.target.list_tags())
for target in ("opencl", "llvm"):
    library = tvm.compile(builder.get(), target).mod.imports[0]
    print([module.inspect_source() for module in library.imports] or library.inspect_source())
"""
    absent = python(script.format(before="importlib.metadata.entry_points = lambda **_: []", after=""))
    present = python(script.format(before="", after="import topi_intel.api, topi_intel.passes"))
    assert absent.startswith("False") and "__kernel" in absent
    address = re.compile("0x[0-9a-f]+")  # LLVM's alias sets are named by pointers.
    assert address.sub("", present) == address.sub("", absent).replace("False", "True", 1)
