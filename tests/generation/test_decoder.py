"""`Decoder` and `topi-intel generate`, against a plain loop on ONNX Runtime."""

import collections
import json
import sys

import numpy as np
import onnx
import pytest

from tests.support.decoders import POSITIONS, WORDS, Reference, decoder
from topi_intel import Decoder, Error
from topi_intel.cli import main
from topi_intel.generation.sampling import Sampler

PROMPT = [3, 1, 4, 1, 5]


def greedy(prompt, count):
    reference, tokens, new = Reference(decoder()), list(prompt), prompt
    for _ in range(count):
        logits = reference.run({"input_ids": np.array([new]), "attention_mask": np.ones((1, len(tokens)), np.int64)})
        tokens += (new := [int(logits[0, -1].argmax())])
    return tokens[len(prompt) :]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("decoder")
    onnx.save(decoder(), folder / "model.onnx")
    (folder / "config.json").write_text(json.dumps({"max_position_embeddings": POSITIONS}))
    return folder


@pytest.fixture(scope="module")
def model(folder, intel_device):
    return Decoder(folder, device=intel_device)


def test_greedy_tokens_from_the_last_logits_alone(model):
    assert model.model.outputs[0].shape == (1, 1, WORDS)
    assert list(model.generate(PROMPT, max_new_tokens=12)) == greedy(PROMPT, 12)
    assert list(model.generate(np.array([7]), 3)) == greedy([7], 3)
    assert list(model.generate(PROMPT, 0)) == []


def test_it_stops_at_the_end_of_the_context(model):
    assert list(model.generate([2] * (POSITIONS - 2), 50)) == greedy([2] * (POSITIONS - 2), 3)


def test_a_builders_folder_names_its_file_and_end_tokens(folder, tmp_path, intel_device):
    expected = greedy(PROMPT, 6)
    onnx.save(decoder(), tmp_path / "other.onnx")
    settings = {"decoder": {"filename": "other.onnx"}, "eos_token_id": [WORDS, expected[3]]}
    (tmp_path / "genai_config.json").write_text(json.dumps({"model": settings}))
    tokens = list(Decoder(tmp_path, device=intel_device).generate(PROMPT, 6))
    assert tokens == expected[: expected.index(expected[3]) + 1]


def test_the_seed_decides_the_draws(model):
    first, again, other = (list(model.generate(PROMPT, 20, temperature=2, seed=seed)) for seed in (1, 1, 2))
    assert first == again != other


def test_calls_that_take_turns_do_not_disturb_each_other(model):
    # Each turn fills the cache anew, in one piece. The last layer has no causal mask, so the reference does so too.
    def refilled(tokens):
        return tokens + greedy(tokens, 1)

    a, b = PROMPT, [9, 8]
    for pair in zip(model.generate(a, 3), model.generate(b, 3), strict=True):
        a, b = refilled(a), refilled(b)
        assert pair == (a[-1], b[-1])


@pytest.mark.parametrize(
    "options, shares",
    [({}, [0.1, 0.4, 0.2, 0.3]), ({"top_k": 2}, [0, 4 / 7, 0, 3 / 7]), ({"top_p": 0.8}, [0, 4 / 9, 2 / 9, 3 / 9])],
)
def test_draws_follow_the_probabilities(options, shares):
    sample = Sampler(**{"temperature": 2, "top_k": None, "top_p": None, "seed": 0, **options})
    counts = collections.Counter(sample(2 * np.log([0.1, 0.4, 0.2, 0.3])) for _ in range(2000))
    np.testing.assert_allclose([counts[token] / 2000 for token in range(4)], shares, rtol=0.15)


@pytest.mark.parametrize(
    "prompt, options, message",
    [
        ([], {}, "empty"),
        ("text", {}, "tokenizer"),
        ([[1, 2]], {}, "flat list"),
        ([WORDS], {}, "vocabulary"),
        ([1] * (POSITIONS + 1), {}, "context holds 64"),
        ([1], {"max_new_tokens": -1}, "max_new_tokens"),
        ([1], {"temperature": -1}, "temperature"),
        ([1], {"top_p": 0}, "top_p"),
    ],
)
def test_bad_requests_are_refused_at_once(model, prompt, options, message):
    with pytest.raises(Error, match=message):
        model.generate(prompt, **options)


def test_bad_folders(tmp_path):
    with pytest.raises(Error, match="not a folder"):
        Decoder(tmp_path / "absent")
    for text, message in (("{}", "neither"), ("{", "cannot read"), ('{"n_positions": 8}', "no model.onnx")):
        (tmp_path / "config.json").write_text(text)
        with pytest.raises(Error, match=message):
            Decoder(tmp_path)


def test_the_command_names_what_it_lacks(folder, capsys, monkeypatch):
    assert main(["generate", str(folder), "w3"]) == 1
    assert "no tokenizer.json" in capsys.readouterr().err
    (folder / "tokenizer_config.json").write_text("{}")
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert main(["generate", str(folder), "w3"]) == 1
    assert "topi-intel[generate]" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.torch
def test_the_command_streams_an_answer_to_a_chat(folder, capsys):
    tokenizers, transformers = pytest.importorskip("tokenizers"), pytest.importorskip("transformers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(WORDS)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    template = "w3 {{ messages[0].content }} w5"
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template).save_pretrained(folder)
    assert main(["generate", str(folder), "w1 w4 w1", "--max-new-tokens", "4"]) == 0
    printed = capsys.readouterr()
    assert printed.out.split() == [f"w{token}" for token in greedy(PROMPT, 4)]
    assert "first token in" in printed.err and "tokens a second" in printed.err
