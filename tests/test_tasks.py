import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import default_samples
from hypothesis import given
from hypothesis import strategies as st

from ropebench import Encoding
from ropebench.results.records import Response
from ropebench.tasks.needle import NeedleTask
from ropebench.tasks.passkey import Passkey
from ropebench.tasks.text import Text

BOS = 188  # The NUL byte, which the text does not hold.


@pytest.fixture(scope="module")
def sample(bundled):
    return default_samples(bundled, 2048, 1)[0]


@pytest.mark.parametrize("bos", [None, BOS])
@pytest.mark.parametrize("task", [Text, NeedleTask, Passkey])
def test_there_is_one_bos_first_and_unscored_or_none(bundled, sample, task, bos):
    probe = task(replace(bundled, bos=bos), 0, 100).probe(sample, 1000)
    for shown, length in [(probe, 1000), (probe.cropped(400, bos), 400)]:
        assert len(shown.tokens) == length
        assert np.flatnonzero(shown.tokens == BOS).tolist() == ([0] if bos else [])
        scored = np.concatenate(shown.groups)
        assert scored.min() > 0
        assert shown.tokens[scored].tolist() == probe.tokens[np.concatenate(probe.groups)].tolist()


def test_every_length_scores_the_same_text(bundled, sample):
    for length in (101, 777, 2048):
        probe = Text(bundled, 0, 100).probe(sample, length)
        assert probe.tokens[probe.groups[0]].tolist() == sample.tokens[-100:].tolist()
        scores = Text(bundled, 0, 100).score(sample, probe, Response([math.log(2)], [0], [100]))
        assert scores["bits_per_byte"] == (1, len(bundled.tokenizer.decode(sample.tokens[-100:].tolist()).encode()))


@given(length=st.integers(192, 2048), seed=st.integers(0, 99))
def test_each_needle_lies_whole_in_its_eighth_and_is_repeated(bundled, sample, length, seed):
    task = NeedleTask(bundled, seed, 1)
    probe, longest = task.probe(sample, length), task.probe(sample, 2048)
    windows = np.lib.stride_tricks.sliding_window_view(probe.tokens, 12)
    assert task.minimum_length(sample) == 192
    for depth, group in enumerate(probe.groups):
        assert len(group) == 8
        hidden, repeat = np.flatnonzero((windows == windows[group[0] - 4]).all(1))
        assert depth * (length - 96) // 8 <= hidden <= (depth + 1) * (length - 96) // 8 - 12
        assert repeat >= length - 96
        assert probe.tokens[group].tolist() == longest.tokens[longest.groups[depth]].tolist()


def test_passkeys_are_stated_in_order_of_depth_and_asked_for_at_the_end(bundled, sample):
    probe = Passkey(bundled, 0, 1).probe(sample, 1500)
    text, depths = bundled.tokenizer.decode(probe.tokens.tolist()), []
    for group in probe.groups[:4]:
        code = bundled.tokenizer.decode(probe.tokens[group].tolist())
        assert len(code) == 6 and code.strip().isdigit()
        assert text.count(f"is{code}") == 2
        depths.append(text.index(f"is{code}. You will"))
    assert depths == sorted(depths)


@pytest.mark.parametrize(("ending", "score"), [(".", 1), ("7.", 0)])
def test_a_passkey_with_one_more_digit_is_wrong(bundled, backend, sample, ending, score):
    task = Passkey(bundled, 0, 1)
    probe = task.probe(sample, 1500)
    answers = np.roll(probe.tokens, -1)
    answers[[group[-1] for group in probe.groups[:4]]] = bundled.encode(ending)[0]

    class Network:
        def __call__(self, tokens, last, *rest):
            return torch.from_numpy(answers[None, :-1][:, -last:, None])

        def logits(self, states):
            return torch.eye(2048)[states[:, 0]]

    response, _ = replace(backend, network=Network()).answer(probe, Encoding(()))
    assert task.score(sample, probe, response)["passkey"] == ([score] * 4, [1] * 4)


def test_targets_are_not_off_by_one(backend):
    class Network(SimpleNamespace):
        def __call__(self, tokens, last, *rest):
            return tokens[:, -last:, None]

    tokens, scored = np.arange(50), np.array([1, 20, 49])
    uniform = Network(logits=lambda states: torch.zeros(len(states), 2048))
    losses, _ = replace(backend, network=uniform).score(tokens, scored, Encoding(()))
    assert losses.exp().tolist() == pytest.approx([2048] * 3)
    counting = Network(logits=lambda states: torch.eye(2048)[states[:, 0] + 1])
    assert replace(backend, network=counting).score(tokens, scored, Encoding(()))[1].all()
