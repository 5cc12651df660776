"""The first token's time and later tokens', beside ONNX Runtime's on the same folder.

python benchmarks/generate.py FOLDER [--prompts 200 1500]

FOLDER is a model as ONNX Runtime GenAI's builder or Optimum writes it. ONNX Runtime runs a plain loop, and
onnxruntime-genai runs too if it is installed and the folder is its builder's. The engines take turns.
"""

import argparse
import importlib.util
import itertools
import json
import os
import pathlib
import statistics
import time

import numpy as np
import onnxruntime

import topi_intel
from topi_intel.support.model_folders import read_folder
from topi_intel.support.processes import cores


def ours(folder):
    start = time.perf_counter()
    decoder = topi_intel.Decoder(folder)
    decoder.model.prepare()
    print(f"ready in {time.perf_counter() - start:.1f} s, on {decoder.model.device.name}")
    return decoder.generate


def plain_loop(folder):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = cores()
    session = onnxruntime.InferenceSession(read_folder(folder).file, options)
    inputs = {each.name: each for each in session.get_inputs()}
    pasts = [name for name in inputs if name.startswith("past_key_values")]
    outputs = ["logits", *(name.replace("past_key_values", "present") for name in pasts)]
    _, heads, _, depth = inputs[pasts[0]].shape
    if isinstance(depth, str):
        depth = json.loads(pathlib.Path(folder, "genai_config.json").read_text())["model"]["decoder"]["head_size"]
    dtype = np.float16 if "float16" in inputs[pasts[0]].type else np.float32

    def generate(new):
        cache, total = [np.zeros((1, heads, 0, depth), dtype)] * len(pasts), 0
        while True:
            total += len(new)
            rows = dict(input_ids=new, attention_mask=[1] * total, position_ids=range(total - len(new), total))
            feeds = {name: np.array([row]) for name, row in rows.items() if name in inputs}
            logits, *cache = session.run(outputs, feeds | dict(zip(pasts, cache, strict=True)))
            new = [int(logits[0, -1].argmax())]
            yield new[0]

    return generate


def genai(folder):
    import onnxruntime_genai

    config = onnxruntime_genai.Config(folder)
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": cores()}}}}))
    model = onnxruntime_genai.Model(config)

    def generate(prompt):
        settings = onnxruntime_genai.GeneratorParams(model)
        settings.set_search_options(max_length=len(prompt) + 256)
        generator = onnxruntime_genai.Generator(model, settings)
        generator.append_tokens(prompt)
        while not generator.is_done():
            generator.generate_next_token()
            yield int(generator.get_next_tokens()[0])

    return generate


def timed(generate, prompt, count):
    """The tokens, the seconds to the first, and the median of the others'."""
    start = time.perf_counter()
    tokens, times = zip(
        *((each, time.perf_counter()) for each in itertools.islice(generate(prompt), count)), strict=True
    )
    return tokens, times[0] - start, statistics.median(np.diff(times)) if len(times) > 1 else np.nan


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--prompts", type=int, nargs="+", default=[200, 1500], help="their lengths")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    engines = {"topi-intel": ours(args.folder), "ONNX Runtime": plain_loop(args.folder)}
    if importlib.util.find_spec("onnxruntime_genai") and os.path.exists(f"{args.folder}/genai_config.json"):
        engines["onnxruntime-genai"] = genai(args.folder)
    print(f"{'prompt':>6}  {'engine':18} {'first ms':>9} {'later ms':>9}  tokens equal to ours")
    for length in args.prompts:
        prompt = np.resize(np.random.default_rng(0).integers(100, 250, 23), length).tolist()
        rounds = [[timed(each, prompt, args.tokens) for each in engines.values()] for _ in range(args.rounds)]
        best = np.min([[times for _, *times in own] for own in rounds], axis=0) * 1e3
        for name, (tokens, *_), (first, later) in zip(engines, rounds[0], best, strict=True):
            print(f"{length:6}  {name:18} {first:9.1f} {later:9.2f}  {tokens == rounds[0][0][0]}")
        first, later = best[0] / best[1:].min(axis=0)
        print(f"{length:6}  {'over the faster':18} {first:9.2f} {later:9.2f}")


if __name__ == "__main__":
    main()
