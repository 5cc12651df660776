"""Each graph runs on TVM's LLVM target as written and as simplified. The two must agree."""

import numpy as np
import pytest
import tvm
from tvm import relax
from tvm.relax import op

from tests.support.models import normal
from topi_intel.graph.legalize.scalar_rules import RULES
from topi_intel.graph.simplify import Simplify
from topi_intel.ir import op_name


def weight(*shape, seed=1):
    return relax.const(normal(*shape, seed=seed))


def module_of(body, *shapes):
    builder = relax.BlockBuilder()
    parameters = [relax.Var(f"x{index}", relax.TensorType(shape, "float32")) for index, shape in enumerate(shapes)]
    with builder.function("main", parameters):
        with builder.dataflow():
            result = body(*parameters)
            output = builder.emit_output(relax.Tuple(result if isinstance(result, list) else [result]))
        builder.emit_func_output(output)
    return builder.get()


def operators(module):
    names = (op_name(binding.value) for block in module["main"].body.blocks for binding in block.bindings)
    return [name.removeprefix("nn.") for name in names if name]


def machine(module):
    module = relax.transform.LegalizeOps({name: RULES[name] for name in ["relax.nn.pixel_shuffle"]})(module)
    return relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())


def simplified(body, *shapes, sizes=None):
    """The operators that are left, once the results are shown to be the same."""
    module = module_of(body, *shapes)
    before, both = module.script(), Simplify()(module)
    assert relax.analysis.check_well_formed(both) and module.script() == before
    left = operators(both)
    both["original"] = relax.utils.copy_with_new_vars(module["main"]).with_attr("global_symbol", "original")
    arrays = [tvm.runtime.tensor(normal(*shape, seed=seed)) for seed, shape in enumerate(sizes or shapes)]
    run = machine(both)
    for result, expected in zip(run["main"](*arrays), run["original"](*arrays), strict=True):
        np.testing.assert_allclose(result.numpy(), expected.numpy(), rtol=1e-4, atol=1e-4, strict=True)
    return left


def batch_norm(x, channels, axis=1, **options):
    statistics = [weight(channels, seed=seed) for seed in range(3)]
    return op.nn.batch_norm(x, *statistics, op.exp(weight(channels)), axis, **{"training": False, **options})[0]


IMAGE = (1, 4, 5, 6)


def test_scales_fold_into_each_kind_of_layer():
    def body(x, rows):
        conv = batch_norm(op.nn.conv2d(x, weight(6, 2, 3, 3), groups=2) + op.reshape(weight(6), (6, 1, 1)), 6)
        transposed = weight(6, 1, 1) - op.nn.conv2d_transpose(x, weight(4, 3, 2, 2), groups=2) / weight(1, 6, 1, 1)
        dense = (op.matmul(rows, op.permute_dims(weight(3, 5))) - weight(3)) * relax.const(0.5)
        return [op.nn.dropout(conv)[0], transposed, dense]

    assert simplified(body, IMAGE, (2, 2, 5)) == ["conv2d", "add", "conv2d_transpose", "add", "matmul", "add"]


@pytest.mark.parametrize(
    ("kernel", "window", "plain"),
    [
        ((2, 2), dict(strides=2), True),
        ((4, 6), dict(strides=2, padding=(1, 2, 2, 1), output_padding=(1, 0)), True),
        ((3, 3), dict(strides=2), False),
        ((2, 2), dict(strides=2, output_padding=1), False),
    ],
)
def test_a_transposed_layer_with_few_outputs_gets_one_for_each_phase(kernel, window, plain):
    left = simplified(lambda x: op.nn.conv2d_transpose(x, weight(4, 3, *kernel), **window), IMAGE)
    assert ("conv2d_transpose" not in left) == plain


def test_what_must_not_fold():
    def body(x):
        shared, returned, a, b, c, d = (op.nn.conv2d(x, weight(4, 4, 1, 1, seed=seed)) for seed in range(6))
        scale = weight(4, 1, 1)
        with_zero = relax.const(np.array([1, 0, 2, 3], np.float32).reshape(4, 1, 1))
        return [shared * scale + shared, returned, returned * scale, a * weight(6), scale / b, c / with_zero, d * d]

    left = simplified(body, IMAGE)
    assert (left.count("multiply"), left.count("divide")) == (4, 2)


def test_batch_norm_with_run_time_statistics_and_in_training():
    def body(x, vector):
        inference = op.nn.batch_norm(x, vector, vector, vector, op.abs(vector), -1, center=False, training=False)
        return [inference[0], inference[1], batch_norm(x, 4, training=True)]

    assert simplified(body, IMAGE, (6,)).count("batch_norm") == 1


def test_one_dimensional_layers_stay_two_dimensional_throughout():
    def body(x):
        padded = op.nn.pad(x, [0, 0, 0, 0, 2, 1])
        y = op.nn.relu(batch_norm(op.nn.conv1d(padded, weight(4, 3, 3), strides=2, padding=(0, 1), dilation=2), 4))
        y = op.nn.max_pool1d(y, 2, padding=(1, 0))
        y = op.nn.conv1d_transpose(y, weight(4, 2, 3), strides=2, padding=(1, 0), output_padding=1)
        return op.nn.avg_pool1d(y, 3, 2, (1, 1), count_include_pad=False)

    expected = ["reshape", "conv2d", "add", "relu", "max_pool2d", "conv2d_transpose", "avg_pool2d", "reshape"]
    assert simplified(body, (2, 3, 11)) == expected


def test_channels_last_layers_are_permuted_once():
    def body(x):
        def conv(x):
            return op.nn.conv2d(x, weight(3, 1, 4, 4), padding=(1, 0), data_layout="NHWC", kernel_layout="HWIO")

        y = op.clip(batch_norm(conv(op.nn.pad(x, [0, 0, 0, 1, 2, 0, 0, 0])), 4, axis=3), -1, 1)
        y = op.nn.max_pool2d(conv(y) + y, (2, 3), layout="NHWC")
        return [y, op.mean(y, [1, 2]), op.max(y, [2, 3])]

    expected = ["permute_dims", "conv2d", "add", "clip", "conv2d", "add", "max_pool2d", "permute_dims"]
    assert simplified(body, (1, 5, 6, 4)) == [*expected, "mean", "reshape", "max"]


def test_pools_and_splits():
    def body(x):
        adaptive = [op.nn.adaptive_avg_pool2d(x, size) for size in ((1, 1), (5, 2), (2, 2))]
        parts = op.split(x, 2, axis=2), op.split(x, [1, 3], axis=-1)
        return [*adaptive, op.max(x, [-1, -2]), parts[0][1], parts[1][1]]

    expected = ["mean", "avg_pool2d", "adaptive_avg_pool2d", "max", "reshape", "strided_slice", "strided_slice"]
    assert sorted(simplified(body, IMAGE)) == sorted(expected)


def test_only_a_spatial_zero_pad_folds():
    def body(x):
        spatial = [0, 0, 0, 0, 1, 2, 0, 3]
        pads = [(spatial,), (spatial, "constant", 1.0), (spatial, "reflect"), ([1, 0, 0, 0, 1, 1, 1, 1],)]
        return [op.nn.conv2d(op.nn.pad(x, *pad), weight(2, 4, 3, 3), padding=(1, 0, 0, 2)) for pad in pads]

    assert simplified(body, IMAGE) == ["conv2d"] + ["pad", "conv2d"] * 3


def test_constants_fold():
    def body(x):
        table = op.concat(
            [op.sqrt(op.abs(weight(2, 6))), op.astype(relax.const(np.arange(6).reshape(1, 6)), "float32")]
        )
        row = op.take(op.strided_slice(table, [1], [5], [-7], [-1]), relax.const([2]), axis=0)
        return [x + op.squeeze(op.expand_dims(row, 0)), table]

    assert simplified(body, IMAGE) == ["add"]


def test_a_large_broadcast_is_not_stored():
    module = module_of(lambda x: x + op.broadcast_to(weight(1), (2**15, 2**15)), (1,))
    assert operators(Simplify()(module)) == ["broadcast_to", "add"]


def test_symbolic_batch():
    shape = (tvm.tirx.Var("n", "int64"), 4, 5, 6)
    left = simplified(lambda x: batch_norm(op.nn.conv2d(x, weight(4, 4, 1, 1)), 4), shape, sizes=[(2, 4, 5, 6)])
    assert left == ["conv2d", "add"]


def test_long_chain_needs_no_deep_recursion():
    def body(x):
        for _ in range(1500):
            x = relax.BlockBuilder.current().emit(op.nn.relu(op.reshape(x, IMAGE)))
        return x

    assert operators(Simplify()(module_of(body, IMAGE))) == ["relu"] * 1500


@pytest.mark.filterwarnings("ignore:invalid value")
def test_scalar_rules_pass_nan_and_otherwise_agree_with_tvm():
    def body(x):
        unary = [op.nn.relu, op.nn.relu6, op.nn.gelu, op.nn.gelu_tanh, op.nn.selu, op.nn.silu, op.sigmoid, op.tanh]
        unary += [op.erf, lambda x: op.nn.leakyrelu(x, 0.3), lambda x: op.nn.softplus(x, 2.0, 5.0)]
        binary = [op.maximum(relax.const(0.5), x), op.minimum(x, weight(2, 1)), op.maximum(weight(9), x)]
        return [*(each(x) for each in unary), *binary, op.nn.prelu(x, weight(2), axis=0), op.nn.prelu(x, weight(1))]

    module = module_of(body, (2, 9))
    x = normal(2, 9) * 3
    x[0, 0] = np.nan
    ours = machine(relax.transform.LegalizeOps(RULES)(module))["main"](tvm.runtime.tensor(x))
    for result, expected in zip(ours, machine(module)["main"](tvm.runtime.tensor(x)), strict=True):
        assert np.isnan(result.numpy()[0, 0])
        np.testing.assert_allclose(result.numpy().flat[1:], expected.numpy().flat[1:], rtol=1e-5, atol=1e-6)
