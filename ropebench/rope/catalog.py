"""The table of methods, and their spelling on the command line: `name:option=value:option=value`."""

import re
from dataclasses import MISSING, Field, fields
from pathlib import Path
from typing import Any, get_args

from ropebench.errors import UsageError, choose
from ropebench.options import format_number, parse_length, parse_number
from ropebench.rope import longrope, scaling, windows
from ropebench.rope.method import Method

METHODS: dict[str, type[Method]] = {
    "none": scaling.Unscaled,
    "crop": scaling.Crop,
    "linear": scaling.Linear,
    "ntk": scaling.Ntk,
    "dynamic-ntk": scaling.DynamicNtk,
    "ntk-by-parts": scaling.NtkByParts,
    "llama3": scaling.Llama3,
    "yarn": scaling.Yarn,
    "yarn-band": scaling.YarnBand,
    "mrrope": scaling.MrRope,
    "longrope": longrope.LongRope,
    "rerope": windows.ReRope,
    "leaky-rerope": windows.LeakyReRope,
    "self-extend": windows.SelfExtend,
    "jet-long": windows.JetLong,
}


def parse_method(text: str) -> Method:
    name, _, rest = text.partition(":")
    name = choose("method", name.replace("_", "-"), METHODS)
    known = {field.name: field for field in fields(METHODS[name])}
    options = {}
    # Only a colon before `word=` starts an option, so a path may hold one.
    for option in re.split(r":(?=\s*[\w-]+\s*=)", rest) if rest.strip() else ():
        key, equals, value = option.partition("=")
        key = choose(f"option of {name}", key.replace("-", "_"), known)
        if not equals or key in options:
            raise UsageError(f"Give {key} one value, as in {name}:{key}=VALUE.")
        options[key] = _parse_value(known[key], value.strip(), f"{name}:{key}")
    for key, field in known.items():
        if field.default is MISSING and key not in options:
            raise UsageError(f"{name} needs the option {key}, as in {name}:{key}={key.upper()}.")
    return METHODS[name](**options)


def _parse_value(field: Field[Any], text: str, option: str) -> Any:
    kind = next(iter(get_args(field.type)), field.type)
    if kind is bool:
        return choose(f"value of {option}", text, ("true", "false")) == "true"
    if kind is int:
        return parse_length(text, option)
    if kind is Path:
        return Path(text).expanduser()
    number = parse_number(text, option)
    if number <= 0:
        raise UsageError(f"{option} must be above 0, not {text}.")
    return number


def format_option(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return format_number(value) if isinstance(value, float) else str(value)


def format_method(method: Method) -> str:
    """The one spelling of a method: its name, and the options that differ from their defaults."""
    name = next(name for name, kind in METHODS.items() if kind is type(method))
    changed = (field.name for field in fields(method) if getattr(method, field.name) != field.default)
    return ":".join([name, *(f"{key}={format_option(getattr(method, key))}" for key in changed)])
