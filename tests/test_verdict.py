"""The verdict, the best setting, and `compare`, on runs made up by hand and on released ones."""

import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT
from hypothesis import given
from hypothesis import strategies as st
from made_up import cell, make_run, verdict
from scipy import stats

import ropebench
from ropebench import UsageError, tables
from ropebench.factor_search import screening
from ropebench.report.recommendation import working_lines
from ropebench.results import summary
from ropebench.results.model_results import open_results
from ropebench.results.statistics import weighted_ratios
from ropebench.results.verdict import Verdict

BASE = np.array([1.0, 2, 2.5, 4])
NOISE = np.array([0.002, -0.001, 0.0, -0.001])
REFERENCE = cell("none", 1024, BASE)


def costing(setting, length, nats, noise=1, **options):
    return cell(setting, length, BASE + nats + noise * NOISE, **options)


def judge(item, **options):
    judged = verdict(REFERENCE, item, **options)
    return judged.judge(judged.results.settings[item.setting][item.length])


def text(run):
    return tables.markdown(summary.sections(run))


@pytest.mark.parametrize(
    ("nats", "noise", "hits", "expected", "reason"),
    [
        (0.05, 1, 64, "works", "perplexity +5.1% (-3.9% to +5.6%) is within its margin of +10.0%; retrieval"),
        (0.2, 1, 64, "fails", "perplexity +22.1% (+11.6% to +22.6%) misses its margin of +10.0% by 12.1 points"),
        (0.05, 1, 32, "fails", "misses its margin of -0.200 by 0.300"),
        (0.09, 10, 64, "undecided", "straddles its margin of +10.0%; about 51 samples would settle it"),
        (0.09, 10, 32, "fails", "retrieval -0.500"),
    ],
)
def test_the_verdict_and_its_reason(nats, noise, hits, expected, reason):
    judgement = judge(costing("yarn", 2048, nats, noise, hits=hits))
    assert (judgement.verdict, judgement.samples) == (expected, 4) and reason in judgement.reason


def test_its_interval_is_students_on_the_paired_differences():
    (check, _) = judge(costing("yarn", 2048, 0.05, 40)).checks
    assert check.change[1:] == pytest.approx(stats.ttest_1samp(0.05 + 40 * NOISE, 0).confidence_interval(0.99))


def test_recommend_also_confirms_the_setting_furthest_inside_its_margins():
    cells = costing("ntk", 2048, 0.08, nll=0.1), costing("yarn", 2048, 0.02, nll=0.2, hits=62)
    judged = verdict(REFERENCE, *cells, costing("linear", 2048, 0, nll=0.3, hits=54))
    ranked = judged.rank(judged.results.at(2048))
    assert (ranked[0].setting, screening.safest(judged, ranked).setting) == ("ntk", "yarn")


def test_a_difference_of_accuracies_stays_within_one():
    assert judge(costing("yarn", 2048, 0, hits=[0, 64, 0, 64])).checks[1].change == (-0.5, -1, 1)


def test_a_few_documents_that_agree_just_past_the_margin_do_not_fail_a_setting():
    judgement = judge(costing("yarn", 2048, 0.13))
    assert judgement.checks[0].change.low == pytest.approx(0.13 - stats.norm.ppf(0.995) * 0.07 / 2)
    assert judgement.verdict == "undecided" and "about 30 samples" in judgement.reason


@given(st.lists(st.tuples(st.floats(0, 9), st.integers(1, 9), st.integers(0, 3)), min_size=2, max_size=12))
def test_the_error_is_the_jackknifes_over_clusters(rows):
    sums, counts, clusters = map(np.array, zip(*rows, strict=True))
    found = weighted_ratios([(1, list(zip(sums, counts, strict=True)))], clusters.tolist(), binomial=False)
    assert found.value == pytest.approx(sums.sum() / counts.sum())
    if len(names := set(clusters)) == 1:
        assert math.isnan(found.error)
    else:
        without = [sums[clusters != name].sum() / counts[clusters != name].sum() for name in names]
        assert found.error == pytest.approx(np.std(without) * math.sqrt(len(names) - 1), abs=1e-9)


def test_the_table_and_the_verdict_use_one_estimator_where_counts_differ():
    reference, other = cell("none", 1024, [1, 1], samples=2), cell("yarn", 2048, [1, 1], samples=2)
    for item, losses in ((reference, (90, 1)), (other, (90, 2))):
        for result, loss, tokens in zip(item.results["text"], losses, (90, 1), strict=True):
            result.update(loss=[loss], tokens=[tokens])
    judged = verdict(reference, other)
    values = summary.summarise(make_run(reference, other)).query("metric == 'perplexity'").value.tolist()
    difference = judged.judge(judged.results.settings["yarn"][2048]).checks[0].change.value
    assert difference == pytest.approx(1 / 91) == pytest.approx(math.log(values[1] / values[0]))


@pytest.mark.parametrize("options", [{"documents": "aaaa"}, {"hashes": "0000"}], ids=["one document", "copies"])
def test_spans_of_one_document_and_copies_support_no_claim(options):
    judgement = judge(costing("yarn", 2048, 3), **options)
    assert judgement.verdict == "undecided" and "no interval from one document" in judgement.reason
    assert summary.summarise(make_run(REFERENCE, **options)).query("metric == 'perplexity'").low.isna().all()


def test_a_few_equal_counts_give_no_tie_and_no_interval_of_zero_width():
    cells = [
        cell(name, n, 2, hits, samples=2)
        for name, n, hits in (("none", 1024, 26), ("yarn", 2048, 24), ("ntk", 2048, 10))
    ]
    rows = summary.summarise(run := make_run(*cells)).query("metric == 'retrieval'")
    assert (rows.high - rows.low > 0.1).all() and "tie" not in text(run)
    assert verdict(*cells).judge(run.cells["m", "yarn", 2048]).verdict == "undecided"


def test_a_task_that_the_run_asks_for_and_a_cell_lacks_is_not_measured():
    partial = costing("ntk", 2048, 0)
    del partial.results["needle"]
    judgement = judge(partial)
    assert (judgement.verdict, judgement.reason) == ("not-measured", "needle has no result (not-run)")
    assert "ntk not measured at 2k" in text(make_run(REFERENCE, partial))


def test_every_task_counts():
    reference, other = cell("none", 1024, BASE), costing("yarn", 2048, 0)
    for item, hits in ((reference, 730), (other, 500)):
        item.results["qa"] = [
            {"key": item.setting, "loss": [1.0], "hits": [hits + n], "tokens": [1000]} for n in range(4)
        ]
    judged = verdict(reference, other)
    assert judged.judge(judged.results.settings["yarn"][2048]).reason.startswith("qa_accuracy -0.230")
    assert judged.reach("yarn") == "below 2k"


def test_a_task_that_the_reference_cannot_do_is_left_out_and_said():
    run = make_run(cell("none", 1024, BASE, hits=3), costing("yarn", 2048, 0.01, hits=0))
    summary.write_summary(run)
    assert "Use yarn at 2k" in text(run) and "leaves out retrieval" in text(run)
    assert "retrieval is left out" in pd.read_csv("verdict.csv").reason[1]


def test_effective_length():
    judged = verdict(
        cell("none", 512, BASE + 0.5),
        REFERENCE,
        costing("none", 2048, 1),
        *(costing("yarn", n, nats) for n, nats in [(512, 0.5), (2048, 0), (4096, 0.2), (8192, 0)]),
        *(costing("ntk", n, nats, 10) for n, nats in [(2048, 0), (4096, 0), (8192, 0.09)]),
        *(costing("rerope", n, nats, 10) for n, nats in [(2048, 0.09), (4096, 0)]),
        *(costing("yarn x8", n, nats) for n, nats in [(1024, 0.3), (2048, 0.05), (8192, 0.05)]),
        costing("linear", 2048, 1),
    )
    assert {name: judged.reach(name) for name in judged.results.settings} == {
        "none": "1k",
        "yarn": "2k",
        "ntk": "4k (8k undecided)",
        "rerope": "4k or more",
        "yarn x8": "8k or more",  # What it costs at the trained length is another answer.
        "linear": "below 2k",
    }


def test_one_that_works_beats_one_that_retrieves_better_and_does_not():
    judged = verdict(
        REFERENCE,
        costing("crop", 2048, -0.5, nll=0),
        costing("rerope", 2048, 0.11, nll=0.01),
        costing("linear", 2048, 0.09, 20, nll=0.02),
        costing("ntk", 2048, 0.02, nll=0.6),
        costing("yarn", 2048, 0.06, nll=0.5),
    )
    assert [item.setting for item in judged.rank(judged.results.at(2048))] == ["yarn", "ntk", "linear", "rerope"]
    assert ropebench.export(".", 2048, "transformers").setting == "yarn"


@pytest.mark.parametrize(("noise", "chosen"), [(1, "ntk"), (6, "yarn")])
def test_only_settings_shown_to_be_close_tie_and_then_the_cheaper_on_short_inputs_wins(noise, chosen):
    base, wobble = np.tile(BASE, 4), np.tile(NOISE, 4) * noise**2 / 1.2
    leader, other = cell("yarn", 2048, base + 0.02, nll=0.1), cell("ntk", 2048, base + 0.03 + wobble, nll=0.2)
    other.results["short-text"] = cell("ntk", 2048, base).results["text"]
    judged = verdict(cell("none", 1024, base), leader, other)
    assert judged.best(judged.results.at(2048)).setting == chosen


def test_cells_are_compared_only_on_the_samples_that_they_share():
    reference = cell("none", 1024, [*BASE, 9, 9, 9, 9])
    judged = verdict(reference, costing("ntk", 2048, 0.05), cell("yarn", 2048, [*(BASE + 0.01), 9, 9, 9, 9.01]))
    assert [judged.judge(item).samples for item in judged.results.at(2048)] == [4, 8]
    assert [judged.judge(item).verdict for item in judged.results.at(2048)] == ["works", "works"]
    assert judged.rank(judged.results.at(2048))[0].setting in ("ntk", "yarn")
    assert judged._losses(judged.metrics[0], judged.results.at(2048)) == pytest.approx([2.425, 2.385])


def test_the_output_leads_with_the_answer_and_folds_identical_rows():
    same = [cell(name, 1024, BASE) for name in ("none", "crop", "yarn")]
    for item in same:
        item.results = same[0].results
    run = make_run(*same, costing("yarn", 2048, 0.01), costing("yarn", 4096, 0.5))
    first, table = summary.sections(run)
    assert first.blocks[0] == "Use yarn at 2k, the longest length shown to work. Nothing works at 4k."
    assert table.blocks[0].setting.tolist() == ["none, crop and yarn", "yarn", "yarn"]
    assert all(f"\n{word} " in text(run) for word in ("crop shows", "retrieval is"))
    summary.write_summary(run)
    assert list(pd.read_csv("verdict.csv").columns) == ["model", "setting", "length", "verdict", "reason", "samples"]


def test_when_nothing_works_there_is_no_line_to_paste():
    run = make_run(REFERENCE, costing("yarn", 2048, 0.2), costing("ntk", 2048, 0.4))
    advice, why, *_ = summary.sections(run)[0].blocks
    assert "do not scale this model" in advice and "yarn, fails" in why and "by 12.1 points" in why
    ropebench.plot(".")
    assert "<pre>" not in Path("report.html").read_text()


def test_released_runs_get_no_claim_that_their_samples_do_not_support():
    default, windows = (
        Verdict(open_results(ROOT / "tests" / "released" / name, None)) for name in ("default", "two-window")
    )
    assert default.judge(default.results.settings["yarn"][16384]).verdict == "undecided"
    assert "16k" not in default.reach("yarn").partition("(")[0]
    for length in windows.results.lengths:
        best = windows.best(windows.results.at(length))
        assert windows.judge(best).verdict != "fails" or not working_lines(windows, length)
    assert windows.best(windows.results.at(16384)).setting != "rerope"


def test_compare_is_a_paired_t_test(cli):
    ours, theirs = BASE + 0.05 + 20 * NOISE, BASE
    make_run(REFERENCE, cell("yarn x2", 2048, ours), cell("yarn x4", 2048, ours), cell("ntk", 2048, [*theirs, 7]))
    row = ropebench.compare(".", "yarn x2", "NTK").set_index("metric").loc["perplexity"]
    expected = stats.ttest_rel(ours, theirs)
    assert [row.difference, row.low, row.high, row.p_value, row.samples] == pytest.approx(
        [0.05, *expected.confidence_interval(), expected.pvalue, 4]
    )
    status, words, _ = cli("compare", ".", "yarn x2", "ntk")
    assert status == 0 and "+5.1% (+0.5% to +10.0%)" in words and f"{expected.pvalue:.2g}" in words
    for first, message in (("yarn", "could mean any of"), ("linear", "has no linear"), ("none", "no result at")):
        with pytest.raises(UsageError, match=message):
            ropebench.compare(".", first, "ntk")
