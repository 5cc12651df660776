"""Modules from `relax.frontend.nn`, whose weights are parameters."""

import numpy as np
import pytest
import tvm
from tvm import relax
from tvm.relax.frontend import nn

import topi_intel
from tests.support.samples import reference
from tests.support.tvm_build import assert_close
from tests.support.tvm_vm import Machine
from topi_intel import Error
from topi_intel.workloads import Attention, Conv2d, Norm

CONV = Conv2d((1, 64, 28, 28), (64, 64, 3, 3), padding=1)
RNG = np.random.default_rng(0)
X, ROWS = RNG.standard_normal(CONV.data, np.float32), RNG.standard_normal((3, 20), np.float32)
SHAPES = {"conv.weight": CONV.weight, "conv.bias": (64,), "head.weight": (24, 20)}
WEIGHTS = {name: RNG.standard_normal(shape, np.float32) for name, shape in SHAPES.items()}
FEATURES = reference(CONV, {"data": X, "weight": WEIGHTS["conv.weight"]}) + WEIGHTS["conv.bias"][:, None, None]
SCORES = ROWS @ WEIGHTS["head.weight"].T


class Network(nn.Module):
    def __init__(self):
        self.conv = nn.Conv2D(64, 64, 3, padding=1)
        self.head = nn.Linear(20, 24, bias=False)

    def features(self, x):
        return nn.relu(self.conv(x))

    def scores(self, rows):
        return self.head(rows)


def exported(mode="plain", network=None):
    modes = {"$": {"param_mode": mode, "effect_mode": "none"}}
    features, scores = {"x": nn.spec.Tensor(X.shape, "float32")}, {"rows": nn.spec.Tensor(ROWS.shape, "float32")}
    return (network or Network()).export_tvm({"features": features | modes, "scores": scores | modes})


@pytest.mark.parametrize("mode", ["plain", "packed"])
@pytest.mark.parametrize(
    "params",
    [WEIGHTS, list(WEIGHTS.values()), [tvm.runtime.tensor(array) for array in WEIGHTS.values()]]
    + [[(name, array.astype(np.float64)) for name, array in reversed(WEIGHTS.items())]],
    ids=["dict", "list", "tensors", "pairs"],
)
def test_compile_takes_weights_and_a_functions_name(mode, params):
    model = topi_intel.compile(exported(mode)[0], params=params, function="scores")
    assert [port.name for port in model.inputs] == ["rows"]
    assert_close(model.run([ROWS])[0], SCORES)


def test_compile_takes_the_pair_that_export_gives_and_leaves_it_as_it_is():
    network = Network()
    for name, parameter in network.state_dict().items():
        parameter.data = WEIGHTS[name]
    pair = exported("packed", network)
    before = pair[0].script()
    assert_close(topi_intel.compile(pair, function="features").run([X])[0], np.maximum(FEATURES, 0))
    assert pair[0].script() == before


def test_packed_weights_that_are_not_given_are_inputs():
    model = topi_intel.compile(exported("packed")[0], function="scores")
    assert_close(model.run([ROWS, *WEIGHTS.values()])[0], SCORES)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"function": None, "params": WEIGHTS}, "cannot tell which Relax function"),
        ({"function": "score"}, "no Relax function 'score'; it has .*'scores'"),
        ({}, "'conv.weight' has no data"),
        ({"params": {"conv.weight": WEIGHTS["conv.weight"]}}, "lacks the weight 'conv.bias'"),
        ({"params": list(WEIGHTS.values())[:2]}, "holds 2 weights"),
        ({"params": WEIGHTS | {"head.weight": WEIGHTS["head.weight"].T}}, r"'head.weight' has shape \(20, 24\)"),
        ({"params": WEIGHTS | {"conv.bias": np.zeros(64, complex)}}, "'conv.bias' is complex128"),
        ({"params": "weights.npz"}, "a list or a dict"),
    ],
)
def test_bad_weights_are_named(options, message):
    with pytest.raises(Error, match=message):
        topi_intel.compile(exported(), **{"function": "scores"} | options)


def test_packed_weights_are_not_matched_by_a_guess():
    renamed = {f"{name}1x": array for name, array in WEIGHTS.items()}
    with pytest.raises(Error, match="not those of the module's packed weights"):
        topi_intel.compile(exported("packed")[0], params=renamed, function="scores")


def test_params_of_an_onnx_model_must_name_its_inputs():
    with pytest.raises(Error, match="'conv.weight', which is no input of the model"):
        topi_intel.compile("resnet18", params=WEIGHTS)


@pytest.mark.parametrize("mode", ["plain", "packed"])
def test_transform_params_packs_once_and_allows_winograd(host, mode):  # noqa: F811
    pipeline = relax.get_pipeline("intel_graphics", transform_params=True)
    machine = Machine(exported(mode)[0], host, "intel/cpu", relax_pipeline=pipeline)
    weights = list(WEIGHTS.values())
    packed = machine(weights if mode == "plain" else [weights], function="features_transform_params")
    assert any("pack_weights" in name for name in machine.launched)
    assert_close(machine(X, *packed, function="features")[0], np.maximum(FEATURES, 0))
    assert any("winograd" in name for name in machine.launched)
    assert not any("pack_weights" in name for name in machine.launched)


def test_the_plain_opencl_target_that_jit_detects_gets_sub_group_kernels():
    target = tvm.target.Target({"kind": "opencl", "max_threads_per_block": 256, "thread_warp_size": 1})
    executable = relax.build(exported()[0], target, relax_pipeline="intel_graphics")
    (kernels,) = executable.mod.imports[0].imports
    ours = relax.build(exported()[0], "intel_graphics", relax_pipeline="intel_graphics").mod.imports[0].imports[0]
    assert "intel_sub_group_block_read" in kernels.inspect_source()
    assert sorted(kernels.inspect_source().splitlines()) == sorted(ours.inspect_source().splitlines())


class Block(nn.Module):
    def __init__(self):
        self.first, self.second = nn.LayerNorm(32), nn.RMSNorm(32, -1, bias=False)
        self.qkv, self.up, self.down = (nn.Linear(*sizes, bias=False) for sizes in ((32, 96), (32, 48), (48, 32)))

    def forward(self, x):
        batch, length, _ = x.shape
        heads = nn.split(nn.reshape(self.qkv(self.first(x)), (batch, length, 6, 16)), 3, axis=2)
        x = x + nn.reshape(nn.scaled_dot_product_attention(*heads, is_causal=True), x.shape)
        return x + self.down(nn.silu(self.up(self.second(x))))


@pytest.mark.slow
@pytest.mark.parametrize("length", [19, "length"])
def test_a_transformer_block_has_no_generic_kernel(length):
    module, names = Block().export_tvm({"forward": {"x": nn.spec.Tensor((2, length, 32), "float32")}})
    rng = np.random.default_rng(1)
    weights = {name: rng.standard_normal(tuple(map(int, each.shape)), np.float32) / 4 for name, each in names}
    model, x = topi_intel.compile(module, params=weights), rng.standard_normal((2, 19, 32), np.float32)
    qkv = (Norm(x.shape, 2).reference(x) * weights["first.weight"] + weights["first.bias"]) @ weights["qkv.weight"].T
    heads = qkv.reshape(2, 19, 3, 2, 16).transpose(2, 0, 3, 1, 4)
    y = x + Attention(*[heads[0].shape] * 3, 0.25, causal=0).reference(*heads).reshape(x.shape)
    up = (Norm(x.shape, 2, "rms").reference(y) * weights["second.weight"]) @ weights["up.weight"].T
    assert_close(model.run([x])[0], y + (up / (1 + np.exp(-up))) @ weights["down.weight"].T)
    kinds = [kernel.config and kernel.config["template"] for kernel in model.kernels]
    assert None not in kinds and (kinds.count("norm"), kinds.count("attention")) == (2, 1)
