"""Time `torch.compile`'s intel_graphics backend beside the same network from an ONNX file, eager PyTorch and Inductor.

The networks are from `transformers`, with random weights. Inductor needs a C++ compiler.
"""

from __future__ import annotations

import argparse
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import harness

from topi_intel.cli.options import positive
from topi_intel.runtime import find_device
from topi_intel.support.text import table

NETWORKS = ("resnet", "bert", "vit", "llama")
ENGINES = ("eager", "inductor", "intel_graphics", "onnx")
BFLOAT16_TOLERANCE = 5e-2


def network(name: str, tiny: bool) -> tuple[Any, Any]:
    """ResNet-50, MiniLM's BERT, ViT-small or SmolLM2-135M's Llama in bfloat16, and an input."""
    import torch
    import transformers as hub

    class FirstOutput(torch.nn.Module):
        def __init__(self, inner: Any) -> None:
            super().__init__()
            self.inner = inner

        def forward(self, x: Any) -> Any:
            return self.inner(x)[0]

    torch.manual_seed(0)
    width, heads, side, tokens = (32, 2, 32, 8) if tiny else (384, 12, 224, 128)
    sizes = dict(hidden_size=width, intermediate_size=4 * width, num_attention_heads=heads, num_hidden_layers=1)
    picture, text = torch.randn(1, 3, side, side), torch.randint(1000, (1, tokens))
    if name == "resnet":
        small = dict(depths=[1], hidden_sizes=[64], embedding_size=16) if tiny else {}
        model, x = hub.ResNetForImageClassification(hub.ResNetConfig(**small, num_labels=1000)), picture
    elif name == "bert":
        model, x = hub.BertModel(hub.BertConfig(**sizes | dict(num_hidden_layers=1 if tiny else 6))), text
    elif name == "vit":
        sizes |= {} if tiny else dict(num_hidden_layers=12, num_attention_heads=6)
        model, x = hub.ViTForImageClassification(hub.ViTConfig(**sizes, image_size=side, num_labels=1000)), picture
    else:
        sizes |= {} if tiny else dict(hidden_size=576, num_hidden_layers=30, num_attention_heads=9, vocab_size=49152)
        config = hub.LlamaConfig(**sizes, num_key_value_heads=1 if tiny else 3, use_cache=False)
        model, x = hub.LlamaForCausalLM(config).to(torch.bfloat16), text
    return FirstOutput(model).eval(), x


def engine(kind: str, name: str, args: argparse.Namespace) -> harness.Engine:
    import torch

    import topi_intel
    from topi_intel.support.tensors import to_array

    torch.set_num_threads(args.threads)
    torch.set_grad_enabled(False)
    module, x = network(name, args.tiny)
    if kind == "onnx":
        with tempfile.TemporaryDirectory() as folder:
            torch.onnx.export(module, (x,), Path(folder) / "model.onnx", verbose=False)
            model = topi_intel.compile(Path(folder) / "model.onnx", device=args.device)
        return harness.Engine(partial(model.run, [x.numpy()]), model.device.label)
    options = {"strict": True, "device": args.device} if kind == "intel_graphics" else None
    run = module if kind == "eager" else torch.compile(module, backend=kind, options=options, fullgraph=True)
    where = find_device(args.device).label if options else f"{args.threads} threads"
    return harness.Engine(lambda: [to_array(run(x))], f"torch {torch.__version__}, {where}")


def measure(name: str, args: argparse.Namespace) -> dict[str, Any]:
    results = harness.race({kind: partial(engine, kind, name, args) for kind in args.engines}, args, ("inductor",))
    first = next(iter(results))
    baseline = "onnx" if "onnx" in results else first
    # bfloat16's errors are reported apart, so that they do not loosen the test of the other networks.
    error = "bfloat16_error" if name == "llama" else "error"
    reports = {
        kind: each.report() | {"ratio": each.seconds / results[baseline].seconds, error: each.error(results[first])}
        for kind, each in results.items()
    }
    if any(report.get("bfloat16_error", 0) > BFLOAT16_TOLERANCE for report in reports.values()):
        raise SystemExit(f"the outputs of {name} disagree, so their times mean nothing: {reports}")
    return {"case": name, "baseline": baseline, "engines": reports}


def as_table(case: dict[str, Any]) -> str:
    rows = [
        [
            kind,
            f"{report['median_ms']:.2f}",
            f"{report['ratio']:.2f}",
            f"{report.get('error', report.get('bfloat16_error')):.0e}",
            f"{report['ready_s']:.1f} s",
            report["description"],
        ]
        for kind, report in case["engines"].items()
    ]
    return table([case["case"], "ms", f"/ {case['baseline']}", "error", "ready in", ""], rows, "<>>>>")


def main() -> None:
    parser = harness.make_parser(__doc__)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=NETWORKS, help="default: all")
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES, help="default: all")
    parser.add_argument("--threads", type=positive, default=harness.cores(), help="for PyTorch (default: one a core)")
    parser.add_argument("--tiny", action="store_true", help="one narrow layer of each, to show the cost of a call")
    args = parser.parse_args()
    cases = [measure(name, args) for name in args.networks]
    harness.finish(args, cases, "\n\n".join(map(as_table, cases)))


if __name__ == "__main__":
    main()
