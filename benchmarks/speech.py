"""A piper voice speaks a sentence, and Whisper transcribes it: both from their published files, beside the peers.

python benchmarks/speech.py en_US-ljspeech-medium.onnx whisper_tiny

The voice is from rhasspy/piper-voices, with its .json beside it. The folder is what `optimum-cli export onnx` writes
for openai/whisper-tiny, with the task automatic-speech-recognition-with-past.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import harness
import numpy as np
from harness import Arrays, Engine

PHONEMES = "ðə kwˈɪk bɹˈaʊn fˈɑːks dʒˈʌmps ˌoʊvɚ ðə lˈeɪzi dˈɑːɡ."
ENGINES = ("topi-intel", "onnxruntime", "openvino")
RATE, FRAME, HOP, MELS, FRAMES = 16000, 400, 160, 80, 3000
PROMPT, END, MOST_TOKENS = [50258, 50259, 50359, 50363], 50257, 60
"""Whisper's tokens for: start, English, transcribe, no timestamps; and for the end."""
Runner = Callable[[Arrays], dict[str, np.ndarray]]


def runner(engine: str, path: Path, device: str | None) -> Runner:
    """From host arrays to host arrays, by name. Each engine is imported in its own process."""
    if engine == "topi-intel":
        import topi_intel

        model = topi_intel.compile(path, device=device)
        return lambda feeds: dict(zip((port.name for port in model.outputs), model.run(feeds), strict=True))
    if engine == "onnxruntime":
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = harness.cores(), 3
        session = onnxruntime.InferenceSession(path, options)
        names = [each.name for each in session.get_outputs()]
        return lambda feeds: dict(zip(names, session.run(None, feeds), strict=True))
    sys.modules.update(dict.fromkeys(["openvino.tools", "openvino.tools.ovc"]))  # They would load a telemetry client.
    import openvino

    config = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": harness.cores()}
    request = openvino.Core().compile_model(path, "CPU", config).create_infer_request()
    return lambda feeds: {port.any_name: x for port, x in request.infer(feeds, share_inputs=True).items()}


def voice(engine: str, path: Path, device: str | None) -> Engine:
    """With no noise, so that engines can be compared."""
    table, run = json.loads(Path(f"{path}.json").read_text())["phoneme_id_map"], runner(engine, path, device)
    ids = [table[each][0] for phoneme in f"^{PHONEMES}" for each in (phoneme, "_")] + table["$"]
    feeds = {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": np.array([0, 1, 0], np.float32)}
    return Engine(lambda: [run(feeds)["output"]], f"{len(ids)} phonemes")


def log_mel(sound: np.ndarray, rate: int) -> np.ndarray:
    """Whisper's features of 30 seconds."""
    resampled = np.fft.irfft(np.fft.rfft(sound), len(sound) * RATE // rate) * RATE / rate
    padded = np.pad(np.pad(resampled, (0, FRAMES * HOP - len(resampled))), FRAME // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, FRAME)[::HOP][:FRAMES]
    power = np.abs(np.fft.rfft(frames * np.hanning(FRAME + 1)[:-1])) ** 2
    mels = np.linspace(0, 15 + 27 * np.log(RATE / 2000) / np.log(6.4), MELS + 2)  # Slaney's scale.
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * 6.4 ** ((mels - 15) / 27))
    corners = np.lib.stride_tricks.sliding_window_view(edges, 3)
    filters = [np.interp(np.fft.rfftfreq(FRAME, 1 / RATE), each, [0, 2 / (each[2] - each[0]), 0]) for each in corners]
    logs = np.log10(np.maximum(np.array(filters) @ power.T, 1e-10))
    return (np.maximum(logs, logs.max() - 8)[None] / 4 + 1).astype(np.float32)


def decoder_step(engine: str, folder: Path, features: np.ndarray, device: str | None) -> Engine:
    """Transcribes greedily, and then times the last step. Its outputs are the logits and all the tokens."""
    config = json.loads((folder / "config.json").read_text())
    heads, run = config["decoder_attention_heads"], runner(engine, folder / "decoder_model_merged.onnx", device)
    hidden = runner(engine, folder / "encoder_model.onnx", device)({"input_features": features})["last_hidden_state"]
    feeds: dict[str, Any] = {
        f"past_key_values.{layer}.{side}.{kind}": np.zeros((1, heads, length, hidden.shape[2] // heads), np.float32)
        for layer in range(config["decoder_layers"])
        for side, length in (("decoder", 0), ("encoder", hidden.shape[1]))
        for kind in ("key", "value")
    }
    feeds |= {"input_ids": np.array([PROMPT]), "encoder_hidden_states": hidden, "use_cache_branch": np.array([False])}
    tokens: list[int] = []
    while END not in tokens and len(tokens) < MOST_TOKENS:
        results = run(feeds)
        fresh = (name for name in results if name.startswith("present") and ("decoder" in name or not tokens))
        feeds |= {name.replace("present", "past_key_values"): results[name] for name in fresh}
        tokens.append(int(results["logits"][0, -1].argmax()))
        feeds |= {"input_ids": np.array([tokens[-1:]]), "use_cache_branch": np.array([True])}
    words = {token: word for word, token in json.loads((folder / "vocab.json").read_text()).items()}
    text = "".join(words[token] for token in tokens if token < END).replace("Ġ", " ").strip()
    one_hot = np.arange(results["logits"].shape[-1]) == np.array(tokens)[:, None]  # Any other token is an error of 1.
    return Engine(lambda: [run(feeds)["logits"], one_hot], text)


def report(name: str, results: dict[str, harness.Result]) -> dict[str, Any]:
    peer = min(result.seconds for engine, result in results.items() if engine != "topi-intel")
    engines = {
        engine: result.report() | {"ratio": result.seconds / peer, "error": result.error(results["onnxruntime"])}
        for engine, result in results.items()
    }
    return {"case": name, "engines": engines}


def main() -> None:
    from topi_intel.support.text import table

    parser = harness.make_parser(__doc__)
    parser.add_argument("voice", type=Path, help="a piper voice's .onnx file")
    parser.add_argument("whisper", type=Path, help="a folder with Whisper's encoder and merged decoder")
    parser.set_defaults(tolerance=1e-3)
    args = parser.parse_args()
    spoken = harness.race({name: partial(voice, name, args.voice, args.device) for name in ENGINES}, args, ["openvino"])
    rate = json.loads(Path(f"{args.voice}.json").read_text())["audio"]["sample_rate"]
    features = log_mel(spoken["topi-intel"].outputs[0].ravel(), rate)
    makers = {name: partial(decoder_step, name, args.whisper, features, args.device) for name in ENGINES}
    reports = [report("a sentence", spoken), report("a decoder step", harness.race(makers, args, ["openvino"]))]
    rows = [
        [case["case"], name, f"{r['median_ms']:.2f}", f"{r['ratio']:.2f}", f"{r['error']:.0e}", r["description"]]
        for case in reports
        for name, r in case["engines"].items()
    ]
    harness.finish(args, reports, table(["", "engine", "ms", "/ faster peer", "error", ""], rows, "<<>>>"))


if __name__ == "__main__":
    main()
