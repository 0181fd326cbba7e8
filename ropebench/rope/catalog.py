"""The table of methods, and their spelling on the command line: `name:option=value:option=value`."""

import re
from collections.abc import Collection
from dataclasses import MISSING, fields
from pathlib import Path
from types import NoneType
from typing import Any, get_args, get_type_hints

from ropebench.errors import UsageError, choose
from ropebench.options import format_number, parse_length, parse_number
from ropebench.rope import bands, longrope, scaling, windows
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
    "dca": bands.DualChunk,
    "lampe": bands.LaMpe,
    "dpe": bands.Dpe,
}


def parse_method(text: str) -> Method:
    name, _, options = text.partition(":")
    name = choose("method", name.replace("_", "-"), METHODS)
    return METHODS[name](**parse_options(METHODS[name], name, options))


def parse_options(kind: type, name: str, text: str, skip: Collection[str] = ()) -> dict[str, Any]:
    """Values for the fields of a dataclass, but for those in `skip`, from `text`, which followed `name:`."""
    known, options = {field.name: field for field in fields(kind) if field.name not in skip}, {}
    if text.strip() and not known:
        raise UsageError(f"{name} takes no options.")
    # Only a colon before `word=` starts an option, so a path may hold one.
    for option in re.split(r":(?=\s*[\w-]+\s*=)", text) if text.strip() else ():
        key, _, value = option.partition("=")
        key = choose(f"option of {name}", key.replace("-", "_"), known)
        if not value.strip() or key in options:
            raise UsageError(f"Give {key} one value, as in {name}:{key}=VALUE.")
        options[key] = _parse_value(get_type_hints(kind)[key], known[key].default, value.strip(), f"{name}:{key}")
    for key, field in known.items():
        if field.default is MISSING and field.default_factory is MISSING and key not in options:
            raise UsageError(f"{name} needs the option {key}, as in {name}:{key}={key.upper()}.")
    return options


def _parse_value(hint: Any, default: Any, text: str, option: str) -> Any:
    kind = next((part for part in get_args(hint) if part is not NoneType), hint)
    if kind is str:
        return text
    if kind in (int, float) and default == 0 and re.fullmatch(r"0+(\.0*)?", text):
        return kind(0)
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


def format_options(instance: Any, skip: Collection[str] = ()) -> str:
    """`:option=value` for each field of a dataclass that differs from its default, to follow its name."""
    values = {field: getattr(instance, field.name) for field in fields(instance) if field.name not in skip}
    return "".join(f":{field.name}={format_option(value)}" for field, value in values.items() if value != field.default)


def format_method(method: Method) -> str:
    """The one spelling of a method: its name, and the options that differ from their defaults."""
    return next(name for name, kind in METHODS.items() if kind is type(method)) + format_options(method)
