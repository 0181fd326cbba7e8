"""How each engine is told a setting. Each function returns None if the engine would not run it exactly.

Checked against Transformers 5.27, the source of vLLM 0.36 and SGLang 1.0, and llama.cpp build 9222.
"""

import math
import shlex
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from ropebench.engines.overrides import RopeExport, config_overrides, exact_forms, transformers
from ropebench.models.configs import BUNDLED, BUNDLED_NAME
from ropebench.options import format_number
from ropebench.results.records import Cell, ModelInfo
from ropebench.rope.config import yarn_scale

# The prefix of a GGUF file's keys, where it is not the model type.
GGUF_ARCHITECTURES = {"mistral": "llama", "gpt_neox": "gptneox", "gemma3_text": "gemma3", "ministral3": "mistral3"}


def _server_overrides(info: ModelInfo, form: RopeExport, length: int, extra: dict[str, Any]) -> str | None:
    """What vLLM and SGLang share. Both fix one table at start-up, and may merge our parameters into the model's."""
    rope = form.rope
    if not form.static or (rope.kind == "yarn" and length > rope.trained_length * rope.factor):
        return None  # Their YaRN tables end at the trained length times the factor.
    if rope.kind == "longrope":
        if info.config.layout != "half":
            return None
        extra = extra | dict.fromkeys(("short_mscale", "long_mscale"), rope.encoding(length).attention_factor)
    if "type" in info.published.parameters:
        extra = extra | {"type": rope.kind}
    return config_overrides(info, form, extra)


def _location(info: ModelInfo) -> str:
    if (source := info.source) == BUNDLED_NAME:
        source = str(BUNDLED.relative_to(Path.cwd()) if BUNDLED.is_relative_to(Path.cwd()) else BUNDLED)
    return f"./{source}" if source.startswith("-") else source


def vllm(info: ModelInfo, form: RopeExport, length: int) -> str | None:
    overrides = _server_overrides(info, form, length, {})
    return overrides and shlex.join(
        ["vllm", "serve", _location(info), "--hf-overrides", overrides, "--max-model-len", str(length)]
    )


def sglang(info: ModelInfo, form: RopeExport, length: int) -> str | None:
    rope, extra = form.rope, dict[str, Any]()
    if rope.layer_type and rope.kind != "default" and not form.shipped:
        return None  # Its Gemma 3 attention reads only the base.
    if rope.kind == "yarn":  # It ignores attention_factor, and multiplies its own default by attn_factor.
        extra = {"attn_factor": rope.encoding(length).attention_factor / yarn_scale(rope.factor)}
        extra |= {key: None for key in ("mscale", "mscale_all_dim") if key in info.published.parameters}
    overrides = _server_overrides(info, form, length, extra)
    start = ["python", "-m", "sglang.launch_server", "--model-path", _location(info)]
    return overrides and shlex.join([*start, "--json-model-override-args", overrides, "--context-length", str(length)])


def llama_cpp(info: ModelInfo, form: RopeExport, length: int) -> str | None:
    rope, get = form.rope, form.rope.parameters.get
    if not form.static:
        return None
    flags: dict[str, object] = {"-m": "MODEL.gguf", "-c": length}
    if not form.shipped:
        # A GGUF file holds these two as tensors, which no flag removes.
        if info.published.parameters["rope_type"] in ("llama3", "longrope") or rope.kind not in (
            "default",
            "linear",
            "yarn",
        ):
            return None
        flags["--rope-scaling"] = "none" if rope.kind == "default" else rope.kind
        flags |= {"--rope-freq-base": format_number(rope.geometry.base), "--rope-scale": format_number(rope.factor)}
        if rope.kind == "yarn":
            if not get("truncate") or not math.isclose(rope.parameters["attention_factor"], yarn_scale(rope.factor)):
                return None
            flags["--yarn-orig-ctx"] = rope.trained_length
            flags |= {f"--yarn-beta-{end}": format_number(rope.parameters[f"beta_{end}"]) for end in ("fast", "slow")}
    if length > info.config.max_position_embeddings:  # The server would cap the context at the model's own.
        model_type = info.config.model_type
        flags["--override-kv"] = f"{GGUF_ARCHITECTURES.get(model_type, model_type)}.context_length=int:{length}"
    return shlex.join(["llama-server", *(str(word) for pair in flags.items() for word in pair)])


ENGINES: dict[str, Callable[[ModelInfo, RopeExport, int], str | None]] = {
    "transformers": transformers,
    "vllm": vllm,
    "sglang": sglang,
    "llama.cpp": llama_cpp,
}


def written(info: ModelInfo, cell: Cell, engines: Iterable[str] = ENGINES) -> dict[str, str]:
    """For each of the engines that can run a cell's setting exactly, the plainest way to tell it."""
    lines, left = dict[str, str](), list(engines)
    for form in exact_forms(info, cell):
        lines |= {engine: line for engine in left if (line := ENGINES[engine](info, form, cell.length))}
        if not (left := [engine for engine in left if engine not in lines]):
            break
    return lines
