"""How each engine is told a setting. Each function returns None if the engine would not run it exactly."""

import shlex
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from ropebench.engines import llama_cpp
from ropebench.engines.architectures import SGLANG_BASE_ONLY, is_checked
from ropebench.engines.overrides import RopeExport, config_overrides, exact_forms, transformers
from ropebench.models.configs import BUNDLED, BUNDLED_NAME
from ropebench.results.model_config import ModelConfig
from ropebench.results.records import Cell, ModelInfo
from ropebench.rope.config import RopeConfig, same_table, yarn_scale

# A server's context holds the prompt and the answer. This much is added, so that a prompt of the measured length fits.
ROOM = 256
ANY_GGUF = "MODEL.gguf"


def context_for(target: str, form: RopeExport, length: int) -> int:
    """The length with room for an answer, as far as the table reaches and stays the same."""
    wider = _claiming(form, length + ROOM).rope
    same = all(same_table(form.rope.encoding(length), wider.encoding(size)) for size in (length, length + ROOM))
    context = length + ROOM if same else length
    # SGLang extends its YaRN table to the context, and llama.cpp keeps none.
    return int(min(context, _yarn_end(form.rope))) if target == "vllm" else context


def _claiming(form: RopeExport, context: int) -> RopeExport:
    return replace(form, rope=replace(form.rope, claimed_length=max(form.rope.claimed_length, context)))


def _yarn_end(rope: RopeConfig) -> float:
    """Where the YaRN tables of vLLM and SGLang end, as they are first built."""
    return round(rope.trained_length * rope.factor, 6) if rope.kind == "yarn" else float("inf")


def _server_overrides(info: ModelInfo, form: RopeExport, context: int, extra: dict[str, Any]) -> str | None:
    """What vLLM and SGLang share. Both fix one table at start-up, and may merge our parameters into the model's."""
    rope = form.rope
    if not form.static or info.config.format != "safetensors":  # An adapter or a GGUF file is served in other ways.
        return None
    if rope.kind == "longrope":
        if info.config.layout != "half":
            return None
        extra = extra | dict.fromkeys(("short_mscale", "long_mscale"), rope.encoding(context).attention_factor)
    if "type" in info.published.parameters:
        extra = extra | {"type": rope.kind}
    return config_overrides(info, _claiming(form, context), extra)


def _location(info: ModelInfo) -> list[str]:
    if (revision := info.config.revision) and info.source.endswith(f"@{revision}"):
        return [info.source.removesuffix(f"@{revision}"), "--revision", revision]
    return [str(BUNDLED) if info.source == BUNDLED_NAME else info.source]


def vllm(info: ModelInfo, form: RopeExport, length: int) -> str | None:
    context = context_for("vllm", form, length)
    overrides = _server_overrides(info, form, context, {}) if context >= length else None
    return overrides and shlex.join(
        ["vllm", "serve", *_location(info), "--hf-overrides", overrides, "--max-model-len", str(context)]
    )


def sglang(info: ModelInfo, form: RopeExport, length: int) -> str | None:
    rope, context, extra = form.rope, context_for("sglang", form, length), dict[str, Any]()
    if (rope.kind != "default" and info.config.model_type in SGLANG_BASE_ONLY) or length > _yarn_end(rope):
        return None
    if rope.kind == "yarn":  # It ignores attention_factor, and multiplies its own default by attn_factor.
        extra = {"attn_factor": rope.encoding(length).attention_factor / yarn_scale(rope.factor)}
        extra |= {key: None for key in ("mscale", "mscale_all_dim") if key in info.published.parameters}
    if rope.kind == "longrope" and context > rope.trained_length:
        # It takes the position that equals the original length for position 0. So let no position reach that.
        if rope.encoding(1) != rope.encoding(context):
            return None
        stated = {"original_max_position_embeddings": context, "attention_factor": rope.encoding(1).attention_factor}
        form = replace(form, rope=replace(rope, parameters=rope.parameters | stated, trained_length=context))
    overrides = _server_overrides(info, form, context, extra)
    start = ["python", "-m", "sglang.launch_server", "--model-path", *_location(info)]
    return overrides and shlex.join([*start, "--json-model-override-args", overrides, "--context-length", str(context)])


def llama_server(info: ModelInfo, form: RopeExport, length: int, file: str = ANY_GGUF) -> str | None:
    flags = llama_cpp.flags(info, form, context_for("llama.cpp", form, length))
    return None if flags is None else shlex.join(["llama-server", "-m", file, *flags])


ENGINES: dict[str, Callable[[ModelInfo, RopeExport, int], str | None]] = {
    "transformers": transformers,
    "vllm": vllm,
    "sglang": sglang,
    "llama.cpp": llama_server,
}
# What `export --to` takes. A GGUF is a file to write, and not a line to paste.
TARGETS = (*ENGINES, "gguf")


def _runs(target: str, info: ModelInfo, form: RopeExport, length: int) -> bool:
    if not is_checked(target, info.config.model_type):
        return False
    if target == "gguf":
        return llama_cpp.gguf_changes(info, form, context_for(target, form, length)) is not None
    return ENGINES[target](info, form, length) is not None


def forms_for(target: str, info: ModelInfo, cell: Cell) -> Iterator[RopeExport]:
    """The forms of a cell's setting that the target runs exactly, the plainest first."""
    return (form for form in exact_forms(info, cell) if _runs(target, info, form, cell.length))


def written(info: ModelInfo, cell: Cell, engines: Iterable[str] = ENGINES) -> dict[str, str]:
    """For each of the engines that can run a cell's setting exactly, the plainest way to tell it."""
    forms = {engine: next(forms_for(engine, info, cell), None) for engine in engines}
    return {name: line for name, form in forms.items() if form and (line := ENGINES[name](info, form, cell.length))}


def runs_checkpoint(engine: str, config: ModelConfig, rope: RopeConfig) -> bool:
    """Whether there is an export to this engine of a checkpoint whose own config states `rope`."""
    info, length = ModelInfo("", "", rope.geometry, rope.trained_length, rope, config, []), rope.claimed_length
    form = RopeExport(rope, rope.kind != "dynamic" and rope.encoding(1) == rope.encoding(length), shipped=True)
    return any(_runs(target, info, form, length) for target in {engine, "gguf" if engine == "llama.cpp" else engine})
