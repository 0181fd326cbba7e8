from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import SMALL, default_samples, value
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import ropebench
from ropebench import Placement, UsageError
from ropebench.models.loading import ModelOptions
from ropebench.tasks.catalog import parse_tasks
from ropebench.tasks.key_tokens import Evaluator, far_repeats


@pytest.fixture(scope="module")
def sample(bundled):
    """Its end repeats a far run of random tokens."""
    sample = default_samples(bundled, 600, 1)[0]
    words = [
        token
        for token in bundled.ordinary_tokens
        if (text := bundled.tokenizer.decode([token]))[0] == " " and text[1:].isalpha()
    ]
    sample.tokens[50:70] = sample.tokens[-30:-10] = np.random.default_rng(0).choice(words, 20)
    return replace(sample, tokens=np.array(bundled.encode(bundled.tokenizer.decode(sample.tokens.tolist()))))


@given(text=st.text("abc", min_size=40, max_size=120), near=st.integers(1, 20))
def test_a_repeat_is_a_key_if_only_the_far_context_holds_it(text, near):
    expected = [
        place
        for place in range(len(text) - 30, len(text))
        if text[place - 3 : place + 1] in text[:place]
        and text[place - 1 : place + 1] not in text[max(0, place - near - 1) : place]
    ]
    assert far_repeats(np.array(list(text.encode())), 30, near).tolist() == expected


def test_every_length_has_the_same_keys_in_the_input_of_text(bundled, sample):
    text, keyed = (spec.build(bundled, 0, 64) for spec in parse_tasks("key-tokens:short=256,text"))
    for length in (100, 512):
        probe = keyed.probe(sample, length)
        assert probe.tokens.tolist() == text.probe(sample, length).tokens.tolist()
        assert set(range(length - 27, length - 10)) <= set(probe.groups[0]) < set(text.probe(sample, length).groups[0])


@torch.no_grad()
def losses(backend, tokens, last):
    placement = Placement(backend.model.published.encoding(len(tokens)), len(tokens), backend.device)
    ids = torch.tensor(tokens)
    logits = backend.network.logits(backend.network(ids[None, :-1], last, placement, "reference", ()))
    return F.cross_entropy(logits[0], ids[-last:], reduction="none").numpy()


def test_an_evaluators_keys_follow_longppl_and_carry_to_another_tokenizer(bundled, backend, sample):
    tokens, evaluator = sample.tokens, Evaluator(backend, "none", 256)
    long, short = losses(backend, tokens, 64), losses(backend, tokens[-256 - 64 :], 64)
    expected = len(tokens) - 64 + np.flatnonzero((short - long > 2) & (long < 2))
    assert evaluator.keys(bundled, tokens, 64) == expected.tolist() and len(expected) > 10

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    by_byte = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    by_byte.pre_tokenizer, by_byte.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    other, decode = replace(bundled, tokenizer=by_byte), bundled.tokenizer.decode
    its_tokens = np.array(other.encode(decode(tokens.tolist())))
    keys = evaluator.keys(other, its_tokens, len(other.encode(decode(tokens[-64:].tolist()))))
    assert by_byte.decode(its_tokens[keys].tolist()) == decode(tokens[expected].tolist())


def test_the_run_folder_keeps_an_evaluators_keys(bundled, sample, monkeypatch):
    def keys(short):
        task = parse_tasks(f"key-tokens:evaluator=bundled:short={short}")[0].build(bundled, 0, 64)
        task.prepare([sample], Path(), ModelOptions(device="cpu"))
        assert task.metrics()[0].name.startswith("longppl_bundled_short_256")
        return task.probe(sample, 300).groups[0].tolist()

    first = keys(256)
    monkeypatch.delattr(Evaluator, "keys")
    assert keys(256) == first != []
    with pytest.raises(UsageError, match="covers the whole span"):
        keys("4k")


def test_key_tokens_cost_no_pass_beside_text_and_leave_it_unchanged(passes):
    options = SMALL | {"methods": "yarn", "samples": 4}
    alone = ropebench.sweep(**options, tasks="text", out="alone")
    count = len(passes)
    both = ropebench.sweep(**options, tasks="text,key-tokens:short=64", out="both")
    assert len(passes) == 2 * count
    assert value(both, "yarn", 512) == pytest.approx(value(alone, "yarn", 512), rel=1e-5)
    assert value(both, "yarn", 512, "far_repeat_perplexity_short_64") < value(both, "yarn", 512)
