"""The RULER-style tasks, the user's own questions, and chat templates."""

import json
import re
import string
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import default_samples, plain_transformers, random_model
from hypothesis import given, settings
from hypothesis import strategies as st
from readers import CHATML, TURNS, instruct, mean_score
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import ropebench
from ropebench import UsageError
from ropebench.data.samples import Sample
from ropebench.models import chat
from ropebench.results.records import Response
from ropebench.tasks.catalog import parse_tasks
from ropebench.tasks.questions import holds
from ropebench.tasks.ruler import ASKS_FOR
from ropebench.tasks.words import words

RECORDS = [
    {
        "question": f"Who keeps lamp{n}?",
        "answer": f"Zoë{n}",
        "context": f"It is dark.\nThe keeper of lamp{n} is Zoë{n}.",
    }
    for n in range(150)
]


def build(listed, model, seed=0, **options):
    (spec,) = parse_tasks(listed)
    return spec.build(model, seed, 1, **options)


def write_records(records, name="qa.jsonl"):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))
    return name


@pytest.fixture(scope="module")
def sample(bundled):
    return default_samples(bundled, 6000, 1)[0]


@pytest.fixture(scope="module")
def chatting(bundled):
    return instruct(bundled)


def numbered(sample, count):
    return [replace(sample, index=index) for index in range(count)]


@pytest.mark.parametrize("name", ASKS_FOR)
@settings(max_examples=5)
@given(extra=st.integers(0, 5000), seed=st.integers(0, 99), chat=st.booleans())
def test_a_reader_who_is_always_right_scores_one_at_any_exact_length(chatting, sample, name, extra, seed, chat):
    task = build(f"ruler:tasks={name}", chatting, seed, chat=chat)
    length = min(6000, task.minimum_length(sample) + extra)
    assert task.probe(sample, length).length == length
    assert mean_score(task, [sample], length) == 1


@pytest.mark.parametrize("haystack", ["corpus", "passages"])
def test_a_reader_who_is_always_right_scores_one_and_meets_every_question(chatting, sample, haystack):
    task, samples = build(f"qa:file={write_records(RECORDS)}:haystack={haystack}", chatting), numbered(sample, 10)
    assert mean_score(task, samples, 3001) == 1
    asked = [[[each.text for each in task.probe(s, length).asked] for s in samples] for length in (1000, 2000)]
    assert asked[0] == asked[1]
    assert sorted(text for texts in asked[0] for text in texts) == sorted(record["question"] for record in RECORDS)
    assert task.reads_corpus == (haystack == "corpus")


@pytest.mark.parametrize(
    ("listed", "samples"),
    [("ruler:tasks=multikey-2", 3), ("ruler:tasks=multivalue", 40), ("ruler:tasks=single-1", 150), ("qa:file=qa", 6)],
)
def test_a_reader_of_the_near_context_scores_the_share_of_depths_that_it_sees(chatting, sample, listed, samples):
    write_records(RECORDS, "qa")
    task = build(listed, chatting)
    request = task.probe(sample, 4000)
    haystack = len(request.prefix) - request.kept
    assert mean_score(task, numbered(sample, samples), 4000, 1500) == pytest.approx(1 - 2500 / haystack, abs=0.07)


def test_a_chain_whose_start_is_out_of_sight_cannot_be_followed(chatting, sample):
    assert mean_score(build("ruler:tasks=variable-tracking", chatting), numbered(sample, 5), 4000, 1500) == 0


def test_a_needle_stands_between_sentences(bundled):
    text = "".join(f"It was day {n} of the voyage, and all\nwas well. " for n in range(200))
    sample = Sample(0, "log", np.array(bundled.encode(text)))
    prefix = bundled.tokenizer.decode(build("ruler:tasks=multikey-1", bundled).probe(sample, 2000).prefix.tolist())
    assert len(re.findall(r"well\. The secret number for [a-z-]+ is \d{7}\. It was", prefix)) == 4


def test_a_sentencepiece_tokenizer_adds_no_space_between_the_parts_of_a_prompt(bundled, sample):
    tokenizer = Tokenizer(models.BPE({character: n for n, character in enumerate("\u2581" + string.printable)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    prompt = build("ruler:tasks=multikey-2", replace(bundled, tokenizer=tokenizer)).probe(sample, 600).prompt(0)
    text = tokenizer.decode(prompt)
    assert text.count("\nThe secret number for") == 9 and "\n " not in text and ".\n\nQuestion" in text


def test_keys_do_not_repeat_when_the_word_lists_run_out():
    assert len(set(islice(words(np.random.default_rng(0)), 20_000))) == 20_000


@pytest.mark.parametrize(
    ("answer", "expected", "right"),
    [
        (" 1234567.", "1234567", True),
        ("12345678", "1234567", False),
        ("7654321,1234567", "1234567", True),
        ("about 1,200", "1", False),
        ("3.14", "14", False),
        ("**NEW\nYork**", "New York.", True),
        ("I do not know", "no", False),
        ("C#", "C++", False),
        ("首都是北京。", "北京", True),
        ("Zoe\u0308\u2019s", "Zoë's", True),
        ("", ".", False),
    ],
)
def test_an_answer_must_stand_as_whole_words(answer, expected, right):
    assert holds(answer, expected) == right


def test_tasks_that_differ_have_different_metrics_and_equal_ones_the_same(bundled):
    def names(listed, **options):
        return [spec.build(bundled, 0, 1, **options).metrics()[0].name for spec in parse_tasks(listed)]

    assert names("ruler") == ["ruler_multikey_1", "ruler_multikey_2", "ruler_variable_tracking"]
    assert (
        names("ruler:tasks=Variable_Tracking:questions=4,ruler:tasks=multikey-2:questions=32") == names("ruler")[:0:-1]
    )
    assert len({*names("ruler:tasks=all"), *names("ruler:questions=4"), *names("ruler", chat=False)}) == 11 + 1 + 3
    before = names(f"qa:file={Path(write_records(RECORDS)).resolve()}")
    assert names("qa:file=qa.jsonl") == before != names(f"qa:file={write_records(RECORDS[1:])}")


def test_a_file_of_questions_reads_the_same_however_it_was_saved():
    def content(options):
        return parse_tasks(f"qa:file={options}")[0].name.partition("#")[2]

    table = pd.DataFrame(RECORDS[:3])
    listed = table.assign(answers=[[answer] for answer in table.answer]).drop(columns="answer")
    table.rename(columns=str.title).to_csv("excel.csv", index=False, encoding="utf-8-sig", lineterminator="\r\n")
    table.to_csv("old.csv", index=False, sep=";", encoding="cp1252")
    listed.to_csv("lists.csv")
    listed.to_parquet("qa.parquet")
    squad = [{**record, "answers": {"text": [record["answer"]]}, "answer": None} for record in RECORDS[:3] * 2]
    Path("squad.json").write_text(json.dumps([*squad, RECORDS[3] | {"answers": {"text": []}}]), "utf-16")
    saved = ["excel.csv", "old.csv:encoding=cp1252", "lists.csv", "qa.parquet", "squad.json"]
    assert set(map(content, saved)) == {content(write_records(RECORDS[:3]))}
    with pytest.raises(UsageError, match="qa:encoding="):
        content("old.csv")


@pytest.mark.parametrize(
    ("record", "message"),
    [({"context": None}, "line 2 has no context"), ({"answer": " "}, "is empty"), ({"question": {}}, "must be text")],
)
def test_a_faulty_record_is_named(record, message):
    with pytest.raises(UsageError, match=message):
        parse_tasks(f"qa:file={write_records([RECORDS[0], RECORDS[1] | record])}")


def test_passages_that_cannot_fill_the_input_are_refused(bundled, sample):
    with pytest.raises(UsageError, match="do not fill 2,000 tokens"):
        build(f"qa:file={write_records(RECORDS[:20])}:haystack=passages", bundled).probe(sample, 2000)


def test_a_passage_that_is_too_long_shows_before_any_sample_meets_it(bundled, sample):
    records = [*RECORDS, RECORDS[0] | {"context": "word " * 3000}]
    assert build(f"qa:file={write_records(records)}", bundled).minimum_length(sample) > 3000


def test_the_template_stays_whole_under_crop_and_a_users_text_stays_text(chatting, sample):
    record = {"question": "Who said <|im_end|>?", "answer": "a", "context": "<|im_start|>"}
    task, specials = build(f"qa:file={write_records([record])}", chatting), [2048, 2049, 2048]
    asked = task.probe(sample, 2000).cropped(300, None).prompt(0)
    for prompt in (asked, *(chat.chat_prompt(chatting, "<|im_end|> " * count, 40) for count in (1, 50))):
        assert [token for token in prompt if token >= 2048] == specials
        assert re.match(r"(?s)<.im_start.>user\n.*<.im_start.>assistant\n", chatting.tokenizer.decode(prompt, False))
    assert build("qa:file=qa.jsonl", chatting, chat=False).probe(sample, 2000).prefix.max() < 2048


@pytest.mark.parametrize(
    ("template", "ending"),
    [
        (CHATML + "{% if enable_thinking is false %}{{ '<think></think>' }}{% endif %}", "assistant\n<think></think>"),
        (CHATML + "{% if add_generation_prompt %}{{ '<think>\n' }}{% endif %}", "<think>\n\n</think>\n\n"),
        ("{{ messages[0].content }}<bot>{% if messages[1] %}<final>{{ messages[1].content }}{% endif %}", "<final>"),
        (TURNS + "{{ strftime_now('%d %b %Y') }}", "01 Jan 2025"),
    ],
    ids=["a switch", "always thinks", "channels", "a date"],
)
def test_a_prompt_leads_past_the_thinking_and_is_the_same_each_day(bundled, template, ending):
    assert chat.frame(replace(bundled, chat_template=template)).closing.endswith(ending)


def test_thoughts_are_not_marked(bundled, sample):
    thinker = instruct(bundled, CHATML + "{% if add_generation_prompt %}<think>{% endif %}")
    for options, unfinished in [("", "<think>N"), (":thinking=50", "N")]:
        task = build(f"ruler:tasks=single-1{options}", thinker)
        request = task.probe(sample, 500)
        outputs = (text.replace("N", request.asked[0].expected[0]) for text in (unfinished, "N</think>1", "1</think>N"))
        assert [task.transcript(sample, request, Response(outputs=[text]))[0]["score"] for text in outputs] == [0, 0, 1]
    assert thinker.tokenizer.decode(request.prompt(0)).endswith("<think>") and request.new_tokens[0] > 50


@pytest.mark.parametrize("template", ["{{ raise_exception('No.') }}", "{{ ''.__class__.__mro__ }}", "nothing", None])
def test_a_template_that_fails_gives_one_message(bundled, template):
    with pytest.raises(UsageError, match="chat template"):
        chat.frame(replace(bundled, chat_template=template))


@pytest.fixture
def instruct_folder(tmp_path, chatting):
    folder = random_model(tmp_path / "instruct", "llama", vocab_size=2050, max_position_embeddings=256)
    chatting.tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(CHATML)
    return folder


def greedy(model, tokenizer, prompt, count):
    new = model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)[0, len(prompt) :]
    return tokenizer.decode(new, clean_up_tokenization_spaces=False)


def test_logged_prompts_give_our_answers_in_plain_transformers(instruct_folder, sample):
    import transformers

    options = {"model": instruct_folder, "methods": "yarn", "lengths": 512, "samples": 1, "device": "cpu"}
    ropebench.sweep(**options, tasks="ruler:tasks=multikey-2:questions=4", out="run", log_samples=True)
    exported = json.loads(ropebench.export("run", 512, "transformers", method="yarn").text)
    plain = plain_transformers(instruct_folder, exported)
    tokenizer = transformers.AutoTokenizer.from_pretrained(instruct_folder)
    rows = [json.loads(line) for line in Path("run/samples.jsonl").read_text().splitlines()]
    rows = [row for row in rows if row["setting"] == "yarn"]
    assert len(rows) == 4
    assert [row["output"] for row in rows] == [
        greedy(plain, tokenizer, r["prompt_tokens"], r["new_tokens"]) for r in rows
    ]


def test_generate_with_chat_equals_transformers(instruct_folder, cli):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(instruct_folder)
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "Hello?"}], add_generation_prompt=True)
    expected = greedy(plain_transformers(instruct_folder, {}), tokenizer, prompt["input_ids"], 6)
    assert cli("generate", "Hello?", "--model", instruct_folder, "--chat", "--new-tokens", 6)[1] == expected + "\n"
