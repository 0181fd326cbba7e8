"""Questions that branch from one prefill, against separate passes."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import default_samples, load_model, random_model

from ropebench import Probe, UsageError
from ropebench.models.backend import Questions
from ropebench.results.records import Response
from ropebench.rope.settings import parse_setting


def questions_from(tokens, **fields):
    """Of unlike lengths: three that share a batch, and one that is alone."""
    branches = [tokens[100:109], tokens[110:150], tokens[150:153], tokens[160:165]]
    return Questions(tokens[:100], branches, [6, 4, 9, 1], **fields)


def uncached(backend, prompt, count, encoding):
    from ropebench import Placement

    row, placement = list(prompt), Placement(encoding, len(prompt) + count, backend.device)
    for _ in range(count):
        states = backend.network(torch.tensor([row]), 1, placement, "reference", ())
        row.append(backend.network.logits(states).argmax().item())
    return backend.model.text_after(prompt, row[len(prompt) :])


@pytest.mark.parametrize(("model_type", "method"), [("llama", "yarn"), ("llama", "rerope"), ("gemma3_text", "ntk")])
def test_branching_equals_separate_passes_with_no_cache(tmp_path, model_type, method):
    backend = load_model(random_model(tmp_path, model_type), torch.device("cpu"), torch.float32)
    questions = questions_from(np.random.default_rng(0).integers(2048, size=200))
    encoding = parse_setting(method, None, "auto").encoding(backend.model, questions.length)
    expected = [uncached(backend, questions.prompt(i), n, encoding) for i, n in enumerate(questions.new_tokens)]
    assert backend.answer(questions, encoding)[0].outputs == expected
    assert len(set(expected)) == 4


def test_an_answer_ends_at_a_stop_token_or_before_a_stop_string(bundled, backend):
    questions = replace(questions_from(default_samples(bundled, 200, 1)[0].tokens), new_tokens=[20] * 4)
    encoding = bundled.published.encoding(questions.length)
    whole = backend.answer(questions, encoding)[0].outputs
    cut = backend.answer(replace(questions, stop=("e", "s ")), encoding)[0].outputs
    assert cut == [text.split("e")[0].split("s ")[0] for text in whole] != whole
    stopping = replace(backend, model=replace(bundled, stop_tokens=tuple(bundled.encode(whole[0])[:1])))
    assert stopping.answer(questions, encoding)[0].outputs[0] == ""


def test_logits_that_are_not_finite_give_a_status(bundled, backend):
    encoding = replace(bundled.published.encoding(200), attention_factor=1e30)
    assert backend.answer(questions_from(np.arange(200)), encoding) == ("not-finite", [])


@pytest.mark.parametrize(("kept", "bos", "opening"), [(5, None, 5), (0, 0, 1), (0, None, 0)])
def test_cropping_keeps_the_opening_and_the_questions(kept, bos, opening):
    questions = questions_from(np.arange(200), kept=kept)
    cropped = questions.checked("t", 144, 64).cropped(64, bos)
    assert cropped.length == 64 and cropped.content() != questions.content()
    assert cropped.prompt(0) == [*range(opening), *range(80 + opening, 109)]
    with pytest.raises(UsageError, match="only 44 are shown"):
        questions.checked("t", 144, 44)


def test_a_group_may_be_empty(bundled, backend):
    tokens, encoding = np.arange(20), bundled.published.encoding(20)
    nothing, some = (Probe(tokens, groups).checked("t", 20, 20) for groups in ([[]], [[], [19]]))
    assert backend.answer(nothing, encoding)[0] == Response([0.0], [0], [0])
    assert backend.answer(some, encoding)[0].tokens == [0, 1]
