"""Training with each position encoding, grids, fine-tuning, and the comparison of their sweeps."""

import json
import math
from pathlib import Path

import numpy as np
import oracle
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from helpers import TINY, default_samples, load_model, transformers_perplexity, value, write_text
from hypothesis import given
from hypothesis import strategies as st

import ropebench
from ropebench import Encoding, Geometry, Placement, UsageError
from ropebench.models.generation import decode
from ropebench.models.positions import NAMES, Position
from ropebench.models.small import Shape, Transformer
from ropebench.results import summary
from ropebench.results.records import load_run
from ropebench.training import loop
from ropebench.training.batches import IGNORED, make_batch
from ropebench.training.loop import summed_loss
from ropebench.training.recipe import EchoDrill, Recipe, Stage, WordDrill
from ropebench.training.trainer import Trainer

CPU = torch.device("cpu")
GEOMETRY = Geometry(8, 100.0, 16)


@pytest.fixture(scope="module")
def grid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("grid")
    options = TINY | {"corpus": write_text(folder / "text.txt"), "preset": "study", "steps": 12, "batch": 4}
    return ropebench.train(**options, position=NAMES, seed="0,1", head_dim=32, out=folder / "models")


def random_network(name):
    torch.manual_seed(0)
    network = Transformer(Shape(2, 16, 24, 2, 1, 8, 11), Position(name, 0.5), GEOMETRY).double()
    for parameter in network.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return network


def logits_by_definition(network, name, ids):
    x, own, plain = network.embed_tokens(ids), network.positions, oracle.frequencies(8, 100.0)
    if name == "learned":
        x = x + own.table[: ids.shape[1]]
    if name == "sinusoidal":
        waves = [[(math.cos if d % 2 else math.sin)(p / 1e4 ** (d // 2 / 8)) for d in range(16)] for p in range(12)]
        x = x + torch.tensor(waves, dtype=torch.float64) / 4
    speeds = {"rope": plain, "p-rope": plain * torch.tensor([1, 1, 0, 0])}.get(name, ())
    speeds = (plain * own.gamma + own.beta).detach() if name == "learnable-rope" else speeds
    encoding = Encoding(speeds, slopes=(2**-4, 2**-8) if name == "alibi" else None)
    for layer in network.layers:
        block, normed = layer.self_attn, layer.input_layernorm(x)
        q, k, v = (p(normed).unflatten(-1, (-1, 8)).transpose(1, 2) for p in (block.q_proj, block.k_proj, block.v_proj))
        x = x + block.o_proj(oracle.attention(q, k, v, encoding).transpose(1, 2).flatten(2))
        x = x + layer.mlp(layer.post_attention_layernorm(x))
    return network.norm(x) @ network.embed_tokens.weight.T


@pytest.mark.parametrize("name", NAMES)
def test_the_training_loss_follows_each_encodings_definition(name):
    network, (ids, targets) = random_network(name), torch.randint(11, (2, 3, 12))
    loss = loop._Loss(network, Encoding(GEOMETRY.frequencies), 16, "auto")
    expected = F.cross_entropy(
        logits_by_definition(network, name, ids).flatten(0, 1), targets.flatten(), reduction="sum"
    )
    assert loss(ids, targets, False).item() == pytest.approx(expected.item(), rel=1e-9)
    before = logits_by_definition(network, "rope" if name == "drope" else name, ids)
    assert loss(ids, targets, True).item() == pytest.approx(36 * F.cross_entropy(before.mT, targets).item(), rel=1e-9)


def test_learnable_ropes_gradients_pass_a_numerical_check():
    network, (ids, targets) = random_network("learnable-rope"), torch.randint(11, (2, 2, 12))
    loss = loop._Loss(network, Encoding(GEOMETRY.frequencies), 16, "auto")

    def of(gamma, beta):
        table = {"network.positions.gamma": gamma, "network.positions.beta": beta}
        return torch.func.functional_call(loss, table, (ids, targets, False))

    assert torch.autograd.gradcheck(of, (network.positions.gamma, network.positions.beta))


def test_learnable_frequencies_do_not_shrink_the_weights_gradients():
    network, recipe = random_network("learnable-rope").float(), Recipe((Stage(1, 16, 2, None),), 0.0)
    objective = loop.NextToken(network, Encoding(GEOMETRY.frequencies), recipe, "auto", None, 11, 0)
    Trainer(objective, Path("no")).gradients(0)
    weights = [value.grad.flatten() for name, value in network.named_parameters() if "positions" not in name]
    assert network.positions.beta.grad.norm() > 0.05
    assert torch.cat(weights).norm().item() == pytest.approx(1, abs=1e-4)


@given(st.integers(1, 600), st.integers(0, 99))
def test_the_fused_loss_is_cross_entropy(rows, seed):
    states, weight = (oracle.randn(n, 5, dtype=torch.float64, seed=seed + n).requires_grad_() for n in (rows, 7))
    targets = torch.from_numpy(np.random.default_rng(seed).choice([IGNORED, *range(7)], rows)).to(states.device)
    ours, theirs = summed_loss(states, weight, targets), F.cross_entropy(states @ weight.T, targets, reduction="sum")
    torch.testing.assert_close(*((x, *torch.autograd.grad(3 * x, (states, weight))) for x in (ours, theirs)))


@given(st.sampled_from([32, 100, 256]), st.integers(0, 99))
def test_every_scored_token_of_a_drill_can_be_known(length, step):
    inputs, targets = (part[0] for part in make_batch(None, 2048, WordDrill(1, length, 1, None), 0, step))
    scored = np.flatnonzero(targets != IGNORED)
    assert len(scored) > 4
    assert all(inputs[list(inputs).index(inputs[p]) + 1] == targets[p] and inputs[p] in inputs[:p] for p in scored)
    inputs, targets = (part[0] for part in make_batch(None, 2048, EchoDrill(1, length, 1, None), 0, step))
    assert targets.tolist() == [IGNORED, *inputs[:-1]]


def test_a_grid_trains_each_model_as_it_would_alone(grid):
    assert len(list(grid.iterdir())) == 16
    options = TINY | {"corpus": grid.parent / "text.txt", "preset": "study", "steps": 12, "batch": 4, "head_dim": 32}
    other = ropebench.train(**options, position="alibi,rope", base="10,1e4", seed=1, jobs=2)
    assert sorted(path.name for path in other.iterdir()) == ["alibi-seed1", "rope-10-seed1", "rope-1e4-seed1"]
    for name in ("alibi-seed1", "rope-1e4-seed1"):
        np.testing.assert_allclose(*(pd.read_csv(root / name / "curve.csv").loss for root in (grid, other)), rtol=0.01)
    assert [path.name for path in ropebench.plot(other)] == ["training.png", "training.svg"]


@pytest.mark.parametrize(
    "name", ["p-rope-1e4", "learnable-rope-1e4", "alibi", "nope", "drope-1e4", "sinusoidal", "learned"]
)
def test_only_plain_rope_passes_for_a_llama_and_each_decodes(grid, name):
    import transformers

    folder = grid / f"{name}-seed0"
    for loader in (transformers.AutoModelForCausalLM, transformers.LlamaForCausalLM):
        with pytest.raises((ValueError, OSError)):
            loader.from_pretrained(folder)
    model, prompt = load_model(folder, CPU, torch.float32), [5, 9, 200, 31]
    encoding = model.model.adapt(model.model.published.encoding(32))
    tokens = np.array(prompt + decode(model, [prompt, [1] * 9], encoding, 8)[0])
    assert model.score(tokens, np.arange(4, 12), encoding)[1].all()


def test_a_folder_of_models_gives_one_table_with_pooled_seeds_and_statuses(grid):
    corpus = grid.parent / "text.txt"
    table = ropebench.sweep(model=grid, corpus=corpus, methods="linear", lengths="32,64", tasks="text", out="run")
    table = table[table.metric == "perplexity"].set_index(["model", "setting", "length"])
    assert (
        table.status["alibi-seed0", "linear", 64] == table.status["drope-1e4-seed1", "linear", 32] == "not-applicable"
    )
    assert table.status["learned-seed0", "none", 64] == "beyond-learned-positions"
    assert table.status["learned-seed0", "crop", 64] == table.status["p-rope-1e4-seed0", "linear", 64] == "ok"
    assert (table.value.isna() == (table.status != "ok")).all()
    pooled = pd.read_csv("run/pooled.csv").set_index(["recipe", "setting", "length", "metric"])
    seeds = [table.value[f"alibi-seed{n}", "none", 64] for n in (0, 1)]
    row = pooled.loc["alibi", "none", 64, "perplexity"]
    assert [row.value, row.least, row.most, row.seeds] == pytest.approx([math.prod(seeds) ** 0.5, *sorted(seeds), 2])
    assert len(summary.sections(load_run(Path("run")))) == 1
    assert {path.stem for path in ropebench.plot("run")} == {
        "models",
        "models-2",
        "models-3",
        "training",
        "summary",
        "paper",
        "report",
    }
    assert any(path.stem.startswith("spectrum") for path in ropebench.plot("run", model="p-rope-1e4-seed1"))
    with pytest.raises(UsageError, match="cannot run none exactly"):
        ropebench.export("run", 64, "transformers", model="p-rope-1e4-seed0", method="none")


def test_a_model_that_cannot_retrieve_is_marked(grid):
    ropebench.train(**TINY | {"corpus": write_text(Path("text.txt")), "length": 200, "out": "weak"})
    ropebench.sweep(model=["weak", "bundled"], methods="none", lengths=200, samples=2, device="cpu", out="run")
    text = Path("run/summary.md").read_text()
    assert "weak (never learned to retrieve)" in text and "bundled (never" not in text
    assert "bits_per_byte" in text  # The two have different tokenizers.


@pytest.mark.parametrize(
    ("method", "recorded"), [("linear", "linear"), ("ntk", "default"), ("yarn", "yarn"), ("mrrope", "longrope")]
)
def test_a_fine_tuned_checkpoint_records_its_scaling(bundled, method, recorded):
    options = {"length": "3k", "steps": 1, "batch": 1, "learning_rate": 1e-9, "device": "cpu"}
    folder = ropebench.train(from_="bundled", method=method, corpus=write_text(Path("t.txt")), **options)
    assert json.loads((folder / "config.json").read_text())["rope_parameters"]["rope_type"] == recorded
    both = ropebench.sweep(
        model=["bundled", folder],
        methods=method,
        factors=1.5,
        lengths="3k",
        tasks="text",
        samples=1,
        device="cpu",
        out="run",
    )
    # The weights have hardly moved, so the checkpoint as it is must score as its parent does under the method.
    tuned = value(both[both.model == folder.name], "none", 3072)
    assert tuned == pytest.approx(value(both[both.model == "bundled"], f"{method} x1.5", 3072), rel=1e-4)
    assert tuned == pytest.approx(
        transformers_perplexity(folder, {}, default_samples(bundled, 3072, 1), 3072, 1024), rel=1e-3
    )
    if method == "yarn":
        assert Path("run/fine-tuning.png") in ropebench.plot("run")


def test_fine_tuning_learns_and_keeps_held_out_text_held_out(grid):
    options = {"from_": grid / "rope-1e4-seed0", "corpus": grid.parent / "text.txt", "length": 64, "device": "cpu"}
    folder = ropebench.train(**options, steps=10, batch=2)
    table = ropebench.sweep(
        model=[options["from_"], folder],
        corpus=options["corpus"],
        methods="yarn",
        lengths=64,
        tasks="text",
        device="cpu",
    )
    assert value(table[table.model == folder.name], "none", 64) < value(table[table.model != folder.name], "yarn", 64)
    records = [json.loads((path / "training.json").read_text()) for path in (folder, options["from_"])]
    assert records[0]["trained_on"] == records[1]["trained_on"] != {}
    for changes, message in [
        ({"method": "rerope"}, "cannot record"),
        ({"size": "tiny"}, "fixed by --from"),
        ({"from_": grid / "alibi-seed0"}, "no rotary table"),
        ({"from_": grid / "learned-seed0", "method": "none"}, "none past 32"),
    ]:
        with pytest.raises(UsageError, match=message):
            ropebench.train(**options | changes)


def test_a_diverging_run_stops_and_keeps_its_last_good_checkpoint(cli):
    write_text(Path("text.txt"))
    words = ["train", "--size", "tiny", "--length", 32, "--steps", 60, "--batch", 4, "--corpus", "text.txt"]
    status, _, messages = cli(*words, "--learning-rate", 300, "--out", "m")
    assert status == 2 and "Training diverged at step" in messages and "m/last-good" in messages
    assert not Path("m/config.json").exists() and Path("m/curve.csv").exists()
    model = load_model("m/last-good", CPU, torch.float32)
    tokens = np.array(model.model.encode("line 5 has 5 words\n" * 3))
    assert model.score(tokens, np.arange(1, len(tokens)), model.model.published.encoding(32))[0].mean() < 10


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("queries", "window", "method"), [(150, None, "yarn"), (70, None, "none"), (150, 37, "yarn"), (9, 100, "ntk")]
)
def test_gradients_reach_a_varied_table(queries, window, method):
    q, k, v = (
        oracle.randn(2, heads, n, 16, dtype=torch.float64, seed=n + heads).requires_grad_()
        for heads, n in ((4, queries), (2, 150), (2, 150))
    )
    encoding = ropebench.parse_method(method).encode(Geometry(12, 1e4, 64), 150)
    speeds, gain = (q.new_tensor(x).requires_grad_() for x in (encoding.frequencies, encoding.attention_factor))
    placement = Placement(encoding, 150, q.device)
    placement.vary(speeds, gain)
    ours = ropebench.attention(q, k, v, placement, sliding_window=window)
    by_definition = type("Table", (), vars(encoding) | {"frequencies": speeds, "attention_factor": gain})
    truth = oracle.attention(q, k, v, by_definition, sliding_window=window)
    grads = (torch.autograd.grad(out.square().sum(), (q, k, v, speeds, gain)) for out in (ours, truth))
    torch.testing.assert_close(*grads, rtol=1e-5, atol=1e-5)


@pytest.mark.gpu
@pytest.mark.kernels
def test_every_encoding_trains_on_a_gpu_as_on_a_cpu():
    options = TINY | {"corpus": write_text(Path("text.txt")), "position": NAMES}
    gpu, cpu = (ropebench.train(**options | {"device": device, "out": device}) for device in ("cuda", "cpu"))
    for path in gpu.iterdir():
        np.testing.assert_allclose(
            *(pd.read_csv(root / path.name / "curve.csv").loss for root in (gpu, cpu)), rtol=0.05
        )
