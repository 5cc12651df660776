"""Each activation as an OpenCL kernel, against its definition in float64."""

import math
from functools import partial

import numpy as np
import pytest
from tvm import relax, te

import topi_intel
from topi_intel.compute import activations


def softplus(x):
    return np.logaddexp(x, 0)


def sigmoid(x):
    return np.exp(-softplus(-x))


def leaky(slope):
    return lambda x: np.where(x < 0, slope * x, x)


erf = np.vectorize(math.erf)
CASES = [
    (activations.abs, np.abs),
    (partial(activations.celu, alpha=2), lambda x: np.where(x < 0, 2 * np.expm1(x / 2), x)),
    (partial(activations.clip, low=-1, high=1e30), lambda x: np.clip(x, -1, 1e30)),
    (partial(activations.clip, low=2, high=1), lambda x: np.clip(x, 2, 1)),
    (partial(activations.clip, high=0.5), lambda x: np.minimum(x, 0.5)),
    (partial(activations.elu, alpha=0.25), lambda x: np.where(x < 0, 0.25 * np.expm1(x), x)),
    (activations.erf, erf),
    (activations.gelu, lambda x: x * (1 + erf(x / math.sqrt(2))) / 2),
    (activations.gelu_tanh, lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2),
    (activations.hard_sigmoid, lambda x: np.clip(0.2 * x + 0.5, 0, 1)),
    (activations.hard_swish, lambda x: x * np.clip(x + 3, 0, 6) / 6),
    (activations.leaky_relu, leaky(0.01)),
    (lambda x: activations.maximum(activations.sqrt(x), x), lambda x: np.maximum(np.sqrt(x), x)),
    (lambda x: activations.minimum(x, activations.sqrt(x)), lambda x: np.minimum(x, np.sqrt(x))),
    (activations.mish, lambda x: x * np.tanh(softplus(x))),
    (partial(activations.prelu, slope=-0.5), leaky(-0.5)),
    (activations.relu, lambda x: np.maximum(x, 0)),
    (activations.relu6, lambda x: np.clip(x, 0, 6)),
    (partial(activations.rrelu, lower=0.1, upper=0.4), leaky(0.25)),
    (activations.selu, lambda x: 1.050700987 * np.where(x < 0, 1.673263242 * np.expm1(x), x)),
    (activations.sigmoid, sigmoid),
    (partial(activations.softplus, beta=2), lambda x: softplus(2 * x) / 2),
    (activations.softsign, lambda x: x / (1 + np.abs(x))),
    (activations.sqrt, np.sqrt),
    (partial(activations.swish, beta=1.5), lambda x: x * sigmoid(1.5 * x)),
    (activations.tanh, np.tanh),
]


def run(formulas, x):
    builder, parameter = relax.BlockBuilder(), relax.Var("x", relax.TensorType(x.shape, str(x.dtype)))
    with builder.function("main", [parameter]):
        with builder.dataflow():
            results = [
                builder.emit_te(
                    lambda x, f=f: te.compute(x.shape, lambda i: f(x[i])), parameter, primfunc_name_hint="f"
                )
                for f in formulas
            ]
            output = builder.emit_output(relax.Tuple(results))
        builder.emit_func_output(output)
    return topi_intel.compile(builder.get()).run({"x": x})


@pytest.mark.parametrize(("dtype", "tolerance", "large"), [("float32", 2e-6, 1e30), ("float16", 2e-3, 6e4)])
def test_values_large_inputs_and_nan(dtype, tolerance, large):
    x = np.array([*np.linspace(-25, 25, 201), 1e-3, -1e-3, 100, -100, large, -large, np.nan], dtype)
    for index, result in enumerate(run([formula for formula, _ in CASES], x)):
        with np.errstate(all="ignore"):
            expected = CASES[index][1](x.astype(np.float64))
        assert result.dtype == dtype and np.isnan(result[-1])
        np.testing.assert_allclose(result, expected, tolerance, tolerance, err_msg=str(CASES[index][0]))


def test_softplus_keeps_its_digits_far_below_zero():
    x = np.linspace(-80, 0, 161, dtype=np.float32)
    np.testing.assert_allclose(run([activations.softplus], x)[0], softplus(x.astype(np.float64)), rtol=3e-5)
