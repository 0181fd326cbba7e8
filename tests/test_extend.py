import json
import math
import shlex
import shutil
import signal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from helpers import default_samples, plain_transformers, random_model, run_python, value, write_books, write_json
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from test_ranks import torchrun

import ropebench
from ropebench import UsageError
from ropebench.data.held_out import held_out_samples
from ropebench.data.sources import open_corpus
from ropebench.models import checkpoint, configs, memory
from ropebench.results.records import load_run
from ropebench.rope.config import RopeConfig, same_table
from ropebench.rope.scaling import Yarn
from ropebench.training import model_card, student, trainer
from ropebench.training.distillation import Budget, Distillation, default_steps, weighted_kl
from ropebench.training.scalings import starting_points, with_table
from ropebench.training.short_inputs import draw_short_input

CPU = torch.device("cpu")
# The bundled model, taken to be trained at 320.
QUICK = {"length": 512, "trained_length": 320, "steps": 6, "samples": 2, "methods": "yarn", "device": "cpu"}


def flags(options):
    return [f"--{name.replace('_', '-')}={setting}" for name, setting in options.items()]


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def load(folder, length=1024):
    resolved = configs.resolve(configs.read_config(folder), folder)
    rope = next(starting_points(resolved.swept, resolved.swept.geometry, length))
    return student.load_student(folder, resolved.config, rope, CPU, torch.float32, 0), rope


@pytest.fixture(scope="module")
def books(tmp_path_factory):
    return write_books(tmp_path_factory.mktemp("corpus") / "books", 4)


@pytest.fixture(scope="module")
def extended(tmp_path_factory, books):
    """On one thread, as the processes that the tests start are."""
    folder, threads = tmp_path_factory.mktemp("extend") / "long", torch.get_num_threads()
    torch.set_num_threads(1)
    ropebench.extend(**QUICK, corpus=books, out=folder)
    torch.set_num_threads(threads)
    return folder


@given(st.integers(128, 1024), st.integers(0, 5000), st.integers(0, 99))
def test_a_short_input_is_real_text_at_its_true_positions_with_runs_to_copy(size, dropped, seed):
    span, rng = size + dropped, np.random.default_rng(seed)
    short = draw_short_input(rng, 100_000 + np.arange(span), size, span, bos=7)
    tokens, positions, end = short.tokens, short.positions, short.repeat_rows[0]
    assert (tokens[0], positions[0], positions[-1]) == (7, 0, span - 1)
    assert (np.diff(positions) > 0).all()
    text = np.flatnonzero(~short.planted[:end])
    assert (tokens[text[1:]] == 100_000 + positions[text[1:]]).all()
    assert len(set(short.text_rows) & set(text)) == size // 4
    planted = {tuple(tokens[at : at + 2]) for at in np.flatnonzero(short.planted)}
    assert all(tuple(tokens[row : row + 2]) in planted for row in short.repeat_rows)

    # A query sees just as many keys as in the long input.
    np.testing.assert_allclose(np.exp(short.attention_bias()).sum(1), positions + 1, rtol=1e-5)
    assert short.attention_bias()[:, short.planted | (positions < 4)].max() == 0


@torch.no_grad()
def test_the_key_weights_make_a_short_inputs_attention_more_like_the_long_ones(bundled):
    model, size, span, last = plain_transformers(configs.BUNDLED, {"attn_implementation": "eager"}), 256, 2048, 96

    def on_the_last_piece(tokens, **options):
        """For each layer, head and query of the last piece, the share of its attention that stays in that piece."""
        layers = model(torch.from_numpy(tokens)[None], output_attentions=True, logits_to_keep=1, **options).attentions
        return torch.cat([layer[..., -last:, -last:].sum(-1) for layer in layers])

    errors = np.zeros(2)
    for seed, sample in enumerate(default_samples(bundled, span, 2)):
        short, long = (
            draw_short_input(np.random.default_rng(seed), sample.tokens, size, span, None),
            sample.tokens.copy(),
        )
        long[short.positions] = short.tokens
        truth, weighted = on_the_last_piece(long), torch.from_numpy(short.attention_bias())[None, None]
        for index, mask in enumerate((weighted, weighted.clamp(max=0))):
            found = on_the_last_piece(
                short.tokens, attention_mask=mask, position_ids=torch.from_numpy(short.positions)[None]
            )
            errors[index] += (found - truth).abs().mean().item()
    assert errors[0] < 0.75 * errors[1]


@given(st.integers(1, 30), st.integers(0, 99))
def test_the_fused_loss_is_the_kl_divergence(rows, seed):
    ours, teacher, weights = (torch.from_numpy(x) for x in np.random.default_rng(seed).normal(0, 9, (3, rows, 7)))
    ours, weights = ours.requires_grad_(), weights[:, 0].abs()
    plain = F.kl_div(ours.log_softmax(-1), teacher.softmax(-1), reduction="none").sum(-1) @ weights
    losses = weighted_kl(ours, teacher, weights), plain
    torch.testing.assert_close(*((loss, *torch.autograd.grad(3 * loss, ours)) for loss in losses))


@pytest.mark.parametrize("model_type", ["llama", "qwen3", "gpt_neox", "phi3", "smollm3", "cohere"])
@torch.no_grad()
def test_plain_transformers_runs_the_saved_student_and_the_teacher_is_the_original(model_type):
    original = random_model(Path("original"), model_type)
    model, rope = load(original)
    for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
        parameter += 0.1 * torch.randn_like(parameter)
    tokens, rows = torch.randint(2048, (200,)), torch.arange(200)
    ours, teacher = model(tokens, rows, None, rows), model.teacher(tokens, rows)
    model.save(Path("saved"), with_table(rope, model.table.encoding()))
    for folder, logits in ((original, teacher), ("saved", ours)):
        torch.testing.assert_close(logits, plain_transformers(folder, {})(tokens[None]).logits[0], atol=2e-3, rtol=0)
    assert (ours - teacher).std() > 0.1 * teacher.std()


def test_a_model_that_our_path_does_not_reproduce_is_refused():
    # A convolution mixes tokens without asking the mask.
    hybrid = random_model(Path("hybrid"), "lfm2", layer_types=["conv", "full_attention"], block_multiple_of=8)
    with pytest.raises(student.Unsupported, match=r"differ from those of plain Transformers|does not run with our"):
        load(hybrid)


def test_training_starts_from_yarn_and_keeps_the_scaling_that_a_model_ships_with():
    plain = RopeConfig({"rope_type": "default", "rope_theta": 1e4}, 64, 2048, 2048)
    table, yarn, _ = starting_points(plain, plain.geometry, 8192)
    for rope in (table, yarn):
        assert same_table(rope.encoding(100), Yarn().encode(plain.geometry, 8192, 4))
    linear = RopeConfig({"rope_type": "linear", "rope_theta": 1e4, "factor": 4}, 64, 2048, 8192)
    (table,) = starting_points(linear, linear.geometry, 16384)
    assert np.array(table.parameters["long_factor"])[[0, -1]] == pytest.approx([4, 8])


def test_the_default_steps_grow_with_the_factor_up_to_a_limit():
    assert [default_steps(factor) for factor in (1.5, 4, 8, 16, 512)] == [345, 345, 1380, 5520, 5520]


def test_the_learning_rate_falls_to_zero_as_either_the_steps_or_the_seconds_run_out():
    objective = Distillation(load(configs.BUNDLED, 4096)[0], None, None, 1024, 4096, Budget(100, 60), 0)
    moments = [(0, 0), (4, 1), (50, 1), (75, 1), (10, 45)]
    assert [objective.schedule(*moment).rate_multiplier for moment in moments] == [0.2, 1, 1, 0.5, 0.5]
    assert objective.schedule(100, 1) is objective.schedule(10, 60) is None


def test_the_checkpoint_is_ordinary_and_scores_in_transformers_what_the_check_says(extended, books):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(extended)
    tokenizer = transformers.AutoTokenizer.from_pretrained(extended)
    assert model.config.max_position_embeddings == tokenizer.model_max_length == 512
    assert checkpoint.is_native(configs.read_config(extended))
    record, losses = json.loads((extended / "training.json").read_text()), []
    samples, _ = held_out_samples(open_corpus(books), lambda text: tokenizer(text).input_ids, 512, 2, [record])
    assert [sample.document for sample in samples] == ["00.txt", "02.txt"]
    targets = load_run(extended / "check").header.settings.targets
    for ids in (torch.from_numpy(sample.tokens) for sample in samples):
        losses.append(F.cross_entropy(model(ids[None]).logits[0, -targets - 1 : -1], ids[-targets:]).item())
    summary = pd.read_csv(extended / "check/summary.csv")
    assert value(summary, "extended", 512) == pytest.approx(math.exp(np.mean(losses)), rel=1e-3)

    before, after = (load_file(folder / "model.safetensors") for folder in (configs.BUNDLED, extended))
    changed = {name.split(".", 3)[-1] for name in before if not before[name].equal(after[name])}
    assert changed == {f"self_attn.{part}_proj.weight" for part in "qkvo"}
    assert str(extended) in ropebench.export(extended, 512, "vllm", method="extended").text


def test_the_model_card_gives_the_verdict_and_no_path(extended):
    card = (extended / "README.md").read_text()
    assert all(words in card for words in ("Against the original at 320", "needs no training", "passkey", "nats"))
    assert "ropebench extend --corpus books --length 512 --trained-length 320 --steps 6 --seed 0 --out long" in card
    assert str(extended.parent.parent) not in card


def test_a_result_that_is_no_better_says_so_and_the_original_is_kept_whole(books, cli, monkeypatch):
    original = Path(shutil.copytree(configs.BUNDLED, "original"))
    (original / "chat_template.jinja").write_text("{{ messages[0].content }}")
    before = files(original)
    monkeypatch.setattr("ropebench.training.distillation.LORA_RATE", 0.05)
    monkeypatch.setenv("HOME", str(Path.cwd()))
    status, printed, errors = cli(
        "extend", *flags(QUICK | {"model": original, "corpus": books, "trained_length": 256}), "--out=~/spoilt"
    )
    assert status == 0, errors
    assert "is no better than" in printed
    assert "takes about" in errors
    assert "The check leaves it out" in errors  # The passkey task has no room at this length.
    assert files(original) == before
    assert Path("spoilt/chat_template.jinja").read_text() == "{{ messages[0].content }}"
    assert shlex.split(errors.partition("Draw its check with: ")[2]) == [
        "ropebench",
        "plot",
        str(Path.cwd() / "spoilt/check"),
    ]


KILLED = """
import os
from signal import SIGKILL
from ropebench.cli import main
from ropebench.training import distillation, trainer
trainer.SECONDS_BETWEEN_SNAPSHOTS, draw = 0, distillation.Distillation.draw
distillation.Distillation.draw = lambda self, step: draw(self, step) if step < 4 else os.kill(os.getpid(), SIGKILL)
main()
"""


def test_a_killed_run_resumes_to_the_same_weights(extended, books, cli, passes):
    words, threads = ["extend", *flags(QUICK | {"corpus": books, "out": "killed"})], torch.get_num_threads()
    assert run_python("-c", KILLED, *words).returncode == -signal.SIGKILL
    torch.set_num_threads(1)
    errors = cli(*words)[2]
    torch.set_num_threads(threads)
    assert "Resuming after step 3" in errors
    for name in ("model.safetensors", "config.json"):
        assert Path("killed", name).read_bytes() == (extended / name).read_bytes()
    assert not Path("killed", trainer.SNAPSHOT).exists()

    passes.clear()
    assert "already trained" in cli(*words)[2]
    assert not passes
    options = QUICK | {"corpus": books, "out": "killed"}
    assert "other settings (seed, steps)" in cli("extend", *flags(options | {"steps": 7, "seed": 1}))[2]
    assert "already trained, for 6 steps" in cli("extend", *flags(options | {"minutes": 1}))[2]
    del options["steps"]
    assert "already trained, for 6 steps" in cli("extend", *flags(options))[2]
    Path("killed", model_card.CARD).write_text("My own card.")
    assert "README.md has been changed" in cli(*words)[2]


def test_two_ranks_each_take_an_input_and_keep_to_the_clock(extended, books):
    options = QUICK | {"corpus": books, "out": "two", "tasks": "text", "minutes": 60}
    finished = run_python(*torchrun(2, "extend", *flags(options)))
    assert finished.returncode == 0, finished.stderr
    assert finished.stdout.count("Against the original") == 1
    assert "Its 12 inputs" in Path("two", model_card.CARD).read_text()
    one, two = (pd.read_csv(folder / "curve.csv").loss for folder in (extended, Path("two")))
    assert (one != two).all()
    assert two.mean() == pytest.approx(one.mean(), rel=0.6)


def test_an_engine_that_runs_no_table_gets_yarn(books):
    original = random_model(Path("original"), "qwen3", max_position_embeddings=320)
    ropebench.extend(
        **QUICK | {"steps": 2, "tasks": "text"}, model=original, corpus=books, engine="llama.cpp", out="long"
    )
    assert plain_transformers("long", {}).config.rope_parameters["rope_type"] == "yarn"
    assert ropebench.export("long", 512, "llama.cpp", method="extended").text.startswith("llama-server")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"corpus": "short.txt"}, "short.txt is too short"),
        ({"corpus": "books", "length": "4k"}, "No document reaches 4,096 tokens"),
        ({"model": "gpt2"}, "has no RoPE"),
        ({"model": "mistral"}, "has a sliding window of 40 tokens"),
        ({"length": 256}, "was trained at 320, so --length 256 would not extend it"),
        ({"out": "books"}, "holds files that `ropebench extend` did not write"),
        ({"model": "mistral", "out": "mistral"}, "did not write"),
        ({"out": "short.txt"}, "not a writable folder"),
        ({"minutes": 1e-6}, "Multiply --minutes by"),
        ({"minutes": math.nan}, "--minutes must be a number above 0"),
        ({"steps": 0}, "--steps must be"),
        ({"engine": "vlm"}, "Did you mean 'vllm'"),
        ({"tasks": "txet"}, "Did you mean 'text'"),
        ({"tasks": "passkey", "trained_length": 128}, "passkey task needs .* and the trained length is 128"),
        ({"methods": "yran"}, "Did you mean 'yarn'"),
        ({"memory": 6e6}, "Extending bundled needs at least 0.01 GB"),
    ],
)
def test_a_mistake_gets_one_message_before_any_training(options, message, monkeypatch):
    options = QUICK | {"corpus": write_books(Path("books"), 8), "out": "long"} | options
    Path("short.txt").write_text("Too few words. " * 40)
    if options.get("model") == "mistral":
        random_model(Path("mistral"), "mistral")
    Path("gpt2").mkdir()
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(configs.BUNDLED / name, "gpt2")
    write_json(Path("gpt2/config.json"), {"model_type": "gpt2"})
    if size := options.pop("memory", None):
        monkeypatch.setattr(memory, "capacity", lambda device: size)
    monkeypatch.delattr(trainer.Trainer, "update")
    before = files(".")
    with pytest.raises(UsageError, match=message):
        ropebench.extend(**options)
    assert {path: content for path, content in files(".").items() if not path.name.startswith(".")} == before
