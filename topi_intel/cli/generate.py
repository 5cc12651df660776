"""Have a language model answer a prompt."""

from __future__ import annotations

import argparse
import os
import sys
import time
from typing import Any

from ..errors import Error
from ..generation import Decoder
from ..generation.sampling import Sampler
from ..support.model_folders import read_folder
from ..support.text import printable
from . import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", metavar="FOLDER", help="the model, as ONNX Runtime GenAI's builder or Optimum writes it")
    add("prompt", metavar="PROMPT", help="a user's message, or for a model with no chat template, text to continue")
    add("--raw", action="store_true", help="continue the text, without the chat template")
    add("--max-new-tokens", type=options.positive, default=256, metavar="N", help="(default: 256)")
    add("--temperature", type=float, default=0.0, metavar="T", help="(default: 0, which takes the likeliest token)")
    add("--top-k", type=options.positive, metavar="K", help="draw among so many of the likeliest tokens")
    add("--top-p", type=float, metavar="P", help="draw among the likeliest tokens that add up to this probability")
    add("--seed", type=int, metavar="N", help="makes the draws repeatable")
    add("--device", help="an index from `topi-intel devices`, or part of a name")
    add("--precision", choices=("float32", "float16", "bfloat16"), default="float32", help="of the arithmetic")
    options.add_choices(parser)
    options.add_json(parser)


def _tokenizer(folder: str) -> Any:
    if not any(os.path.exists(os.path.join(folder, name)) for name in ("tokenizer.json", "tokenizer_config.json")):
        raise Error(f"{folder!r} has no tokenizer.json; copy the model's tokenizer files into it")
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # It would say that PyTorch is missing.
    try:
        import transformers
    except ImportError as error:
        raise Error("generate needs a tokenizer library: pip install 'topi-intel[generate]'") from error
    try:
        return transformers.AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
    except Exception as error:  # It raises nearly every kind of error on damaged files.
        raise Error(f"cannot load the tokenizer in {folder!r} ({error}); download its files again") from error


def _encoded(tokenizer: Any, prompt: str, raw: bool) -> list[int]:
    try:
        if raw or not tokenizer.chat_template:
            return list(tokenizer.encode(prompt, verbose=False))
        messages = [{"role": "user", "content": prompt}]
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        return list(tokenizer.encode(text, add_special_tokens=False, verbose=False))
    except Exception as error:  # A chat template may raise anything.
        raise Error(f"cannot encode the prompt ({error}); check that it is valid text, or try --raw") from error


def execute(args: argparse.Namespace) -> None:
    sampling = args.temperature, args.top_k, args.top_p, args.seed
    Sampler(*sampling), read_folder(args.folder)  # Mistakes show before the slow steps.
    tokenizer = _tokenizer(args.folder)
    prompt = _encoded(tokenizer, args.prompt, args.raw)
    decoder = Decoder(
        args.folder, device=args.device, precision=args.precision, tuning_log=args.log, untuned=args.untuned
    )
    answer = decoder.generate(prompt, args.max_new_tokens, *sampling)
    decoder.model.prepare()

    def decoded(tokens: list[int]) -> str:
        return str(tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def show(new: str) -> None:
        if not args.json:
            print("".join(each if each in "\n\t" else printable(each) for each in new), end="", flush=True)

    # A token's text depends on the one before it, and a character may take several tokens.
    context = prompt[-1:]
    tokens, times, text, skipped = list[int](), [time.perf_counter()], "", len(decoded(context))
    for token in answer:
        tokens.append(token)
        times.append(time.perf_counter())
        if not (longer := decoded(context + tokens)[skipped:]).endswith("\N{REPLACEMENT CHARACTER}"):
            show(longer[len(text) :])
            text = longer
    show((longer := decoded(context + tokens)[skipped:])[len(text) :] + "\n")
    first, rate = times[1] - times[0], (len(tokens) - 1) / (times[-1] - times[1]) if len(tokens) > 1 else None
    if args.json:
        figures = {"prompt_tokens": len(prompt), "first_token_seconds": first, "tokens_per_second": rate}
        options.print_json({"text": longer, "tokens": tokens, "device": decoder.model.device.name, **figures})
        return
    later = f", then {rate:.1f} tokens a second" if rate else ""
    print(f"first token in {first * 1e3:,.0f} ms{later}, on {decoder.model.device.name}", file=sys.stderr)
