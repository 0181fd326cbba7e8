import numpy as np
import oracle
import pytest
import torch
from helpers import default_samples, load_model, random_model, write_json

import ropebench
from ropebench import Placement
from ropebench.models.caches import ModelCache
from ropebench.models.generation import decode
from ropebench.rope.catalog import METHODS
from ropebench.rope.settings import parse_setting


def assert_cache_changes_nothing(model, method, ids, kernel="auto"):
    """From a prompt within the trained length of 64 to well past it."""
    encoding = parse_setting(method, None, "auto").encoding(model.model, len(ids))
    tokens, placement = torch.tensor(ids[None], device=model.device), Placement(encoding, len(ids), model.device)
    caches = ModelCache(model.model.layers, len(ids))
    steps = [
        model.network(piece, 1, placement, kernel, caches) for piece in tokens.split([60] + [1] * (len(ids) - 60), 1)
    ]
    uncached = model.network(tokens, len(steps), placement, "reference", ())
    torch.testing.assert_close(torch.cat(steps, 1), uncached, atol=2e-4, rtol=2e-4)


@pytest.mark.kernels
@pytest.mark.parametrize("method", [*METHODS, "yarn:logn=true"])
def test_cached_decoding_equals_an_uncached_pass(tmp_path, method):
    if method == "longrope":
        method += f":file={write_json(tmp_path / 't.json', {'short_factor': [1] * 32, 'long_factor': [3] * 32})}"
    model = load_model(None, oracle.DEVICE, torch.float32, 64)
    assert_cache_changes_nothing(model, method, default_samples(model, 90, 1)[0].tokens)


@pytest.mark.parametrize("model_type", ["gemma3_text", "smollm3", "gpt_neox"])
@pytest.mark.parametrize("method", ["dynamic-ntk", "self-extend"])
def test_cached_decoding_of_pretrained_models(tmp_path, model_type, method):
    model = load_model(random_model(tmp_path, model_type), torch.device("cpu"), torch.float32)
    assert_cache_changes_nothing(model, method, np.arange(100, 180))


def test_greedy_decoding_picks_what_scoring_ranks_first(bundled, backend):
    prompt = default_samples(bundled, 100, 1)[0].tokens.tolist()
    encoding = bundled.published.encoding(120)
    (new,) = decode(backend, [prompt], encoding, 20)
    assert backend.score(np.array(prompt + new), np.arange(100, 120), encoding)[1].all()


@pytest.mark.parametrize("options", [{"method": "yarn"}, {"method": "rerope", "temperature": 0.8}, {"method": "crop"}])
def test_neighbours_and_padding_do_not_change_a_row(options):
    prompts = ["def area(self):", "from sympy import Symbol, Matrix, sqrt\n" * 3, "x = Symbol('x')\n" * 30]
    options = options | {"new_tokens": 12, "trained_length": 64, "device": "cpu"}
    together = ropebench.generate(prompts, **options)
    assert all(together)
    assert together == [ropebench.generate(prompt, **options)[0] for prompt in prompts]
