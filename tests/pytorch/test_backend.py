"""`torch.compile` with the `intel_graphics` backend, and programs from `torch.export`."""

import subprocess
import sys
import warnings

import numpy as np
import pytest

import topi_intel
from tests.support.compiled import templates_of
from topi_intel import compiling

pytestmark = [pytest.mark.slow, pytest.mark.torch]


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.no_grad():
        yield torch


@pytest.fixture
def models(monkeypatch, own_cache):
    """Those that the backend has asked for."""
    made, compile = [], compiling.compile
    monkeypatch.setattr(compiling, "compile", lambda *a, **k: made.append(compile(*a, **k)) or made[-1])
    return made


def strictly(torch, module, **settings):
    return torch.compile(module, backend="intel_graphics", options={"strict": True}, **settings)


def test_a_bfloat16_llama_at_three_lengths(torch, models):
    import transformers

    sizes = dict(vocab_size=96, hidden_size=32, intermediate_size=48, num_attention_heads=2, num_key_value_heads=1)
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, use_cache=False)
    llama = transformers.LlamaForCausalLM(config).to(torch.bfloat16).eval()
    fast = strictly(torch, llama, fullgraph=True, dynamic=True)
    for length in 5, 9, 20:
        tokens = torch.randint(96, (1, length))
        torch.testing.assert_close(fast(tokens).logits, llama(tokens).logits, rtol=0, atol=1e-2)
    (model,) = models
    assert len(model.inputs) == 1 and "attention" in templates_of(model)


def test_weights_are_constants_and_never_stale(torch, models):
    layer, other, x = torch.nn.Linear(8, 4), torch.nn.Linear(8, 4), torch.randn(3, 8)
    fast, fast_other = strictly(torch, layer), strictly(torch, other)
    changes = [lambda: None, lambda: layer.weight.data[2, 3].add_(1), lambda: layer.load_state_dict(other.state_dict())]
    for change in changes:
        change()
        for _ in range(2):
            torch.testing.assert_close([fast(x), fast_other(x)], [layer(x), other(x)])
    assert [len(model.inputs) for model in models] == [1] * 4


@pytest.mark.parametrize("owner", ["torch", "both", "numpy"])
def test_a_digest_follows_every_kind_of_write(torch, owner):
    from topi_intel.pytorch.weights import digests

    weight = torch.from_numpy(np.ones(4096, np.float32)) if owner == "numpy" else torch.ones(4096)
    shared = None if owner == "torch" else weight.numpy()
    writes = [lambda: weight[5].add_(1), lambda: weight.data.mul_(2)]
    writes += [lambda: weight.data[7].add_(1), lambda: weight.numpy().put(9, 5)] * (owner != "numpy")
    writes += [lambda: shared.fill(3)] * (shared is not None)
    for write in writes:
        before = digests([weight])
        assert digests([weight]) == before
        write()
        assert digests([weight]) != before


def test_the_fast_paths_of_transformer_layers(torch):
    attention = torch.nn.MultiheadAttention(16, 2, batch_first=True).eval()
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True, norm_first=True).eval()

    def network(x, padding, future):
        return layer(x, src_key_padding_mask=padding), attention(x, x, x, attn_mask=future)

    inputs = torch.randn(2, 5, 16), torch.arange(5) > torch.tensor([[2], [4]]), torch.ones(5, 5).triu(1).bool()
    torch.testing.assert_close(strictly(torch, network)(*inputs), network(*inputs))


def test_numbers_that_change_become_inputs(torch, models):
    fast, x = strictly(torch, lambda x, count, scale: x[:count] * scale, dynamic=True), torch.randn(9, 3)
    for count, scale in (2, 0.5), (4, 1.5), (5, 2.5), (7, -3.0):
        torch.testing.assert_close(fast(x, count, scale), x[:count] * scale)
    assert len(models) <= 2


def test_types_strides_views_and_changes_in_place(torch):
    class Counter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3))

        def forward(self, x, half, ids, mask):
            self.total += x.sum(0)
            x.mul_(2)
            y = half * 2
            return x[1], y, y.t(), torch.where(mask, ids, -ids), ~mask, self.total + 1

    def arguments():
        half = torch.arange(6.0).bfloat16().view(2, 3)
        return torch.arange(12.0).view(3, 4).t(), half, torch.arange(8)[::2], torch.tensor([True]).expand(4)

    module, eager = Counter(), Counter()
    fast = strictly(torch, module, fullgraph=True)
    for _ in range(2):
        ours, theirs = arguments(), arguments()
        results = fast(*ours)
        torch.testing.assert_close([results, ours, module.total], [eager(*theirs), theirs, eager.total])
    assert results[0].data_ptr() == ours[0][1].data_ptr() and results[1].data_ptr() == results[2].data_ptr()


def test_what_cannot_run_is_left_to_pytorch_with_one_warning(torch):
    layer, x = torch.nn.Linear(4, 4), torch.randn(4, 4)
    for function, cause in (layer, "needs gradients"), (lambda x: torch.linalg.qr(x).R, "qr"):
        fast = torch.compile(function, backend="intel_graphics")
        with torch.enable_grad():
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                results = [fast(x), fast(x)]
            assert [cause in str(each.message) for each in caught if "topi-intel" in str(each.message)] == [True]
            torch.testing.assert_close(results, [function(x)] * 2)
            assert results[0].requires_grad == (function is layer)
            with pytest.raises(topi_intel.Error, match=cause):
                strictly(torch, function)(x)
    with pytest.raises(Exception, match="'speed' is no option"):
        torch.compile(torch.nn.Tanh(), backend="intel_graphics", options={"speed": 1})(x)


_START = """
import sys, torch
torch.manual_seed(0)
network, x = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4)).eval(), torch.randn(1, 3, 5, 5)
fast = torch.compile(network, backend="intel_graphics", options={"strict": True})
with torch.inference_mode():
    torch.testing.assert_close(fast(x), network(x))
print(sorted({"onnxscript", "tvm"} & set(sys.modules)))
"""


def test_a_second_process_neither_exports_nor_compiles(torch, own_cache):
    runs = [subprocess.run([sys.executable, "-c", _START], capture_output=True, text=True) for _ in range(2)]
    assert [run.stdout.strip() for run in runs] == ["['onnxscript', 'tvm']", "[]"], runs[0].stderr + runs[1].stderr


def test_an_exported_program_keeps_its_batch_open(torch):
    layer = torch.nn.Linear(8, 4)
    program = torch.export.export(layer, (torch.randn(2, 8),), dynamic_shapes=[{0: torch.export.Dim("rows")}])
    model = topi_intel.compile(program)
    for x in torch.randn(1, 8), torch.randn(7, 8):
        np.testing.assert_allclose(model.run([x])[0], layer(x), atol=1e-5)
    assert topi_intel.compile(program, dimensions={"rows": 3}).inputs[0].shape == (3, 8)
