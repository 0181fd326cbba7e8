"""The adapter against plain Transformers. The harness itself is not a dependency, so its own test may be skipped."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import load_model, plain_transformers, random_model

from ropebench import UsageError
from ropebench.models.lm_eval import Harness, lm_eval_model
from ropebench.rope.settings import parse_setting

TEXT = "".join(f"line {n} has {n % 7} words\n" for n in range(20))
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 1e4}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return random_model(tmp_path_factory.mktemp("model"), "llama")


def harness(folder, method, **options):
    return Harness(load_model(folder, torch.device("cpu"), torch.float32), parse_setting(method, None, 4), **options)


@torch.no_grad()
def log_likelihood(model, tokens, last):
    ids = torch.tensor(tokens)
    return model(ids[None]).logits[0, -last - 1 : -1].log_softmax(-1).gather(1, ids[-last:, None]).sum().item()


@pytest.mark.parametrize(("method", "overrides", "shown"), [("yarn", {"rope_parameters": YARN}, 999), ("crop", {}, 64)])
def test_a_long_prompt_is_read_whole_unless_the_setting_is_crop(folder, method, overrides, shown):
    ours, plain = harness(folder, method), plain_transformers(folder, overrides)
    tokens = ours.tok_encode(TEXT)
    assert len(tokens) > 2 * 64
    ((value, is_greedy),) = ours._loglikelihood_tokens([(("a", "b"), tokens[:-5], tokens[-5:])])
    assert (value, is_greedy) == (pytest.approx(log_likelihood(plain, tokens[-shown:], 5), rel=1e-4), False)
    new = plain.generate(torch.tensor([tokens[8 - shown :]]), max_new_tokens=8, do_sample=False)[0, -8:].tolist()
    text = ours._model.text_after(tokens, new)
    requests = [SimpleNamespace(args=(TEXT, {"until": until, "max_gen_toks": 8})) for until in ([], text[-4:])]
    assert ours.generate_until(requests) == [text, text.partition(text[-4:])[0]]
    with pytest.raises(UsageError, match="num_beams"):
        ours.generate_until([SimpleNamespace(args=(TEXT, {"num_beams": 4}))])


def test_rolling_scores_each_token_once(folder):
    plain, request = plain_transformers(folder, {"rope_parameters": YARN}), SimpleNamespace(args=(TEXT,))
    whole, windowed = harness(folder, "yarn"), harness(folder, "yarn", rolling_window=101)
    tokens = [whole.eot_token_id, *whole.tok_encode(TEXT)]
    assert whole.loglikelihood_rolling([request]) == pytest.approx([log_likelihood(plain, tokens, len(tokens) - 1)])
    parts = log_likelihood(plain, tokens[:101], 100), log_likelihood(plain, tokens[-101:], len(tokens) - 101)
    assert windowed.loglikelihood_rolling([request]) == pytest.approx([sum(parts)])


def test_the_harness_gives_what_its_own_model_does_when_that_is_told_not_to_truncate(folder):
    lm_eval = pytest.importorskip("lm_eval")
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager
    from transformers import AutoTokenizer

    Path("rows.jsonl").write_text("".join(json.dumps({"text": TEXT[n:]}) + "\n" for n in range(3)))
    data = {"dataset_path": "json", "test_split": "train", "doc_to_text": "text", "doc_to_target": "line"}
    data["dataset_kwargs"] = {"data_files": "rows.jsonl", "cache_dir": "cache"}
    choose = {"output_type": "multiple_choice", "doc_to_choice": ["line one", "no"], "doc_to_target": 0}
    write = {"output_type": "generate_until", "generation_kwargs": {"until": ["e"], "max_gen_toks": 6}}
    tokenizer = AutoTokenizer.from_pretrained(folder, eos_token="\u0100")  # The NUL byte.
    theirs = HFLM(plain_transformers(folder, {"rope_parameters": YARN}), tokenizer=tokenizer, max_length=256)

    def responses(model):
        tasks = [data | choose | {"task": "choose"}, data | write | {"task": "write"}]
        found = lm_eval.simple_evaluate(model, tasks=tasks, task_manager=TaskManager(include_defaults=False))["samples"]
        return [value for row in found["choose"] for value, _ in row["filtered_resps"]], [
            r["resps"] for r in found["write"]
        ]

    (values, texts), (expected, their_texts) = map(responses, (lm_eval_model(folder, method="yarn", factor=4), theirs))
    assert values == pytest.approx(expected, rel=1e-4) and texts == their_texts
