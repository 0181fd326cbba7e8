import pytest
from hypothesis import given
from hypothesis import strategies as st

from ropebench import UsageError
from ropebench.options import MAX_LENGTH, format_length, format_number, parse_length, parse_lengths


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2k..32k", [2048, 4096, 8192, 16384, 32768]),
        (" 2K .. 4k : 1 k ", [2048, 3072, 4096]),
        ("8K, 3000,2k,2048,", [2048, 3000, 8192]),
        ("2k..5k", [2048, 4096, 5120]),
        ([512, "1.5k"], [512, 1536]),
        (64, [64]),
    ],
)
def test_lengths(text, expected):
    assert parse_lengths(text) == expected


@pytest.mark.parametrize(
    "text", ["", "0", "-2k", "32k..2k", "2k..", "2k..4k:0", "1.5", "two", "1..16m:1", "17m", "9" * 400]
)
def test_bad_lengths(text):
    with pytest.raises(UsageError, match="--lengths"):
        parse_lengths(text)


@given(st.integers(1, MAX_LENGTH), st.floats(1e-9, 1e30))
def test_what_is_printed_parses_back(length, number):
    assert parse_length(format_length(length)) == length
    assert float(format_number(number)) == number
