"""The small languages of the options: lengths, ranges and lists of numbers."""

import math
import re
from collections.abc import Iterable

from ropebench.errors import UsageError

MAX_LENGTH = 16 * 1024 * 1024
MAX_LENGTHS = 1024
# A smaller number before a comma and three digits is more likely the thousands of a length.
MIN_LISTED_LENGTH = 32

Listed = str | float | Iterable[str | float]


def split(value: Listed) -> list[str]:
    """The distinct items of a comma-separated string, or of a Python sequence."""
    parts = value if isinstance(value, Iterable) and not isinstance(value, str) else str(value).split(",")
    return list(dict.fromkeys(text for part in parts if (text := str(part).strip())))


def parse_length(value: str | float, option: str = "length") -> int:
    """A number of tokens such as 3000, 2k or 1.5K, where k is 1024 and m is 1024k."""
    match = re.fullmatch(r"([-+]?\d{1,20}(?:\.\d+)?)([km]?)", "".join(str(value).lower().split()))
    size = float(match[1]) * {"": 1, "k": 1024, "m": 1024**2}[match[2]] if match else math.nan
    if not size.is_integer():
        raise UsageError(f"{option}: {value!r} is not a whole number of tokens. Write it like 3000 or 2k.")
    if not 0 < size <= MAX_LENGTH:
        raise UsageError(f"{option}: {value!r} is out of range. Use a size from 1 to {format_length(MAX_LENGTH)}.")
    return int(size)


def parse_lengths(value: Listed, option: str = "--lengths") -> list[int]:
    """Sorted lengths from a list of sizes, doubling ranges (2k..32k) and stepped ranges (2k..8k:1k)."""
    lengths: set[int] = set()
    for match in re.finditer(r"(?<![\w.])(?=(\d{1,3}(?:,\d{3})+)(?!\w))", value) if isinstance(value, str) else ():
        groups = match[1].split(",")
        for joined in (int("".join(groups[:count])) for count in range(2, min(len(groups), 3) + 1)):
            if joined % 1024 == 0 or int(groups[0]) < MIN_LISTED_LENGTH or groups[1].startswith("0"):
                raise UsageError(
                    f"{option}: do you mean {joined}? Commas separate lengths, so write a length without one. "
                    "If you do mean several, put a space after the comma."
                )
    for item in split(value):
        lengths.update(_expand(item, option)[: MAX_LENGTHS + 1])
    if not 0 < len(lengths) <= MAX_LENGTHS:
        raise UsageError(f"{option} must name from 1 to {MAX_LENGTHS} lengths, such as 2k..32k.")
    return sorted(lengths)


def _expand(item: str, option: str) -> list[int]:
    first, dots, rest = item.partition("..")
    if not dots:
        return [parse_length(item, option)]
    last, colon, step = rest.partition(":")
    start, stop = parse_length(first, option), parse_length(last, option)
    if start > stop:
        raise UsageError(f"{option}: the range {item!r} runs backwards. Write {last.strip()}..{first.strip()}.")
    if colon:
        return [*range(start, stop, parse_length(step, option))[:MAX_LENGTHS], stop]
    return [*(start << i for i in range(stop.bit_length()) if start << i < stop), stop]


def format_length(length: int) -> str:
    return f"{length // 1024}k" if length % 1024 == 0 else str(length)


def format_number(value: float) -> str:
    """The shortest exact spelling: 4, 2.5, 1e5."""
    plain = repr(float(value)).removesuffix(".0")
    short = re.sub(r"\.?0*e\+0?", "e", f"{value:e}")
    return short if value >= 1e4 and float(short) == value and len(short) < len(plain) else plain


def as_argument(path: object) -> str:
    """A path that no command takes for an option."""
    return f"./{path}" if str(path).startswith("-") else str(path)


def file_names_only(label: str) -> str:
    """With the folders of a `file=` option left out, for what is shared with others."""
    return re.sub(r"(?<=file=)[^#]*[/\\]", "", label)


def parse_number(text: str | float, option: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise UsageError(f"{option}: {text!r} is not a finite number.")
    return number


def parse_base(text: str | float, option: str) -> float:
    base = parse_number(text, option)
    if base <= 1:
        raise UsageError(f"{option}: a base must be above 1, and {text} is not. A usual one is 1e4.")
    return base


def parse_factor(text: str | float, option: str) -> float | None:
    """A scaling factor, or None for `auto`."""
    if str(text).strip().lower() == "auto":
        return None
    factor = parse_number(text, option)
    if not 1 <= factor <= MAX_LENGTH:
        raise UsageError(f"{option}: a factor must be from 1 to {MAX_LENGTH}, or auto; {text} is not.")
    return factor
