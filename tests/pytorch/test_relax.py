"""Modules from TVM's own importer of exported programs."""

import numpy as np
import pytest

import topi_intel

pytestmark = [pytest.mark.slow, pytest.mark.torch]


def test_decomposed_attention_is_fused(intel_device):
    torch = pytest.importorskip("torch")
    from tvm.relax.frontend.torch import from_exported_program

    class Forms(torch.nn.Module):
        def forward(self, q, k, v, mask):
            attend = torch.nn.functional.scaled_dot_product_attention
            grouped = attend(q, k[:, :2], v[:, :2], is_causal=True, enable_gqa=True)
            return grouped, attend(k, q, v, attn_mask=mask), (v @ k.transpose(2, 3) / 4).softmax(-1) @ q

    torch.manual_seed(0)
    inputs = (*torch.randn(3, 2, 4, 10, 16).unbind(), torch.rand(2, 1, 10, 10) > 0.3)
    inputs[3][0, 0, 5] = False  # This query sees no key.
    module = from_exported_program(torch.export.export(Forms(), inputs))
    model = topi_intel.compile(module, device=intel_device)
    workloads = [kernel.workload for kernel in model.kernels if kernel.workload["operator"] != "elementwise"]
    assert [each["operator"] for each in workloads] == ["attention"] * 3
    assert workloads[0]["causal"] == 0
    for result, expected in zip(model.run(inputs), Forms()(*inputs), strict=True):
        np.testing.assert_allclose(result, expected, atol=1e-5)
