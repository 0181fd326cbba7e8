"""Finding a model's config, and what it says about position once Transformers has resolved it."""

import copy
import json
import os
import re
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ropebench.errors import UsageError, require
from ropebench.files import read_json
from ropebench.results.training import TRAINING
from ropebench.rope.config import RopeConfig, close_frequencies
from ropebench.rope.encoding import Encoding
from ropebench.rope.scaling import Ntk

BUNDLED_NAME = "bundled"
BUNDLED = Path(__file__).parent / "bundled"
CONFIG, GGUF = "config.json", ".gguf"
# NAME or OWNER/NAME, or a GGUF file in such a repository; then any @REVISION.
HUB_NAME = re.compile(r"((\w[\w.-]*/)?\w[\w.-]*(?<!\.json)(?<!\.gguf)|(\w[\w.-]*/){2,}\w[\w.-]*\.gguf)(@\w[\w./-]*)?")
# The small transformer with any positions but plain RoPE. Transformers must not take it for a Llama.
OWN_MODEL_TYPE = "ropebench"
FULL, SLIDING = "full_attention", "sliding_attention"
# The names of the table whose layers see the whole input. DeepSeek V4 reaches far only through its compressed keys.
FAR_SIGHTED = (FULL, "hybrid", "compress")
RECURRENT = ("linear_attention", "conv", "mamba", "recurrent")
# Models whose code gives RoPE to the sliding layers alone.
LOCAL_ROPE = ("afmoe", "cohere2", "cohere2_moe", "exaone4", "exaone_moe", "flint", "kolibri1", "lara_mini")
BLOCKS = ("rope_scaling", "rope_parameters")
# Old spellings of a rope_type.
SYNONYMS = {"su": "longrope", "mrope": "default"}
# Models whose code, not their config, holds the base.
FIXED_ROPE = {name: {"rope_type": "default", "rope_theta": 1e4} for name in ("gptj", "codegen")}
# By model type and max_position_embeddings, where that is not the trained length. From the makers' technical reports.
TRAINED_LENGTHS = {
    ("qwen3", 40960): 32768,
    ("qwen3_moe", 40960): 32768,
    ("qwen2", 131072): 32768,
    ("gemma3_text", 131072): 32768,
}
# No published RoPE model was trained at less, so a config that would imply less must mean something else.
SHORTEST_TRAINED_LENGTH = 2048
MAX_QUOTED = 500


def local_path(source: str | Path) -> Path | None:
    """The file or folder that `source` names, or None if it is a name on the Hugging Face Hub."""
    path = BUNDLED if source == BUNDLED_NAME else Path(os.path.expanduser(source))  # noqa: PTH111  It never raises.
    if str(source) and os.path.exists(path):  # noqa: PTH110  Nor does this, for a name that is too long.
        return path
    if not HUB_NAME.fullmatch(str(source)):
        raise UsageError(f"There is no file or folder {source}, and it is not a Hugging Face name.")
    return None


def read_config(path: Path) -> dict[str, Any]:
    """The config of a file or a folder, as it is written."""
    if path.is_dir() and not (path / CONFIG).is_file():
        advice = "Give the folder that holds it."
        if (path / TRAINING).exists():
            advice = "Its training was interrupted: repeat that command to finish."
        elif files := sorted(path.glob(f"*{GGUF}")):
            advice = f"To use a GGUF file, name the file, as in {files[0]}."
        raise UsageError(f"{path} has no {CONFIG}. {advice}")
    return read_json(path / CONFIG if path.is_dir() else path)


def one_line(error: Exception) -> str:
    """A library's message, whole unless it is very long."""
    return textwrap.shorten(str(error), MAX_QUOTED) or type(error).__name__


@dataclass(frozen=True)
class HFConfig:
    config: Any
    """Transformers' object for the whole model."""
    written: dict[str, Any]
    """The language model's part of the config, as it is written."""
    known: bool
    """False if Transformers does not know the model, and its config was read as a Llama's."""
    layers: list[RopeConfig]
    misplaced: str | None = None
    """The key of a scaling block that stands outside `text_config`, where it has no effect."""

    @property
    def text(self) -> Any:
        return self.config.get_text_config(decoder=True)

    @property
    def swept(self) -> RopeConfig:
        """The table that a method replaces: that of the layers which see the whole input."""
        return next(
            (layer for kind in FAR_SIGHTED for layer in self.layers if layer.layer_type == kind), self.layers[0]
        )

    def own_table(self, layer: RopeConfig, length: int) -> Encoding | None:
        """From the model's own rotary module, if Transformers has one for it."""
        return _own_table(self.text, layer.layer_type, length) if self.known else None

    def layers_without_positions(self) -> list[int]:
        """The indices of the layers that rotate nothing: attention with no RoPE, and recurrent layers."""
        text, count = self.text, getattr(self.text, "num_hidden_layers", 0)
        kinds = getattr(text, "layer_types", None) or getattr(text, "layers_block_type", None) or [FULL] * count
        still = {*RECURRENT, *(kind for kind, block in getattr(text, "rope_parameters", {}).items() if block is None)}
        if text.model_type in LOCAL_ROPE and SLIDING in kinds:
            still |= set(kinds) - {SLIDING}
        # Despite its name, no_rope_layers is 1 where a layer has RoPE.
        rotates = (
            getattr(text, "no_rope_layers", None) or getattr(text, "layer_rope_theta", None) or [True] * len(kinds)
        )
        return [index for index, (kind, on) in enumerate(zip(kinds, rotates, strict=False)) if kind in still or not on]

    def trained_length_doubt(self) -> str | None:
        """Why the config alone does not settle the trained length, if it does not."""
        rope = self.swept
        if _states_original(self.text, rope.parameters) or _known_length(self.text):
            if rope.kind == "longrope" and rope.trained_length == rope.claimed_length and rope.factor == 1:
                return "It holds a table of RoPE factors, but not the length at which it was trained without them."
        elif rope.kind == "linear" and rope.trained_length != rope.claimed_length:
            return (
                f"Under linear scaling, max_position_embeddings can be the length after scaling (it was then trained "
                f"at {rope.trained_length:,}) or before it ({rope.claimed_length:,})."
            )
        return None


def written_blocks(written: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Each dictionary of RoPE parameters in a config as it is written."""
    for block in map(written.get, BLOCKS):
        if isinstance(block, dict) and block:
            yield from [inner for inner in block.values() if isinstance(inner, dict)] or [block]


def resolve(raw: dict[str, Any], source: str | Path) -> HFConfig:
    if raw.get("model_type") == OWN_MODEL_TYPE:
        raise UsageError(f"{source} was trained without plain RoPE, so no engine reads its config. Sweep it instead.")
    transformers = require("transformers", "Reading this model")
    written = raw["text_config"] if isinstance(raw.get("text_config"), dict) else raw
    for block in written_blocks(written):
        old, new = (SYNONYMS.get(str(block.get(key)), block.get(key)) for key in ("type", "rope_type"))
        if old and new and old != new:
            raise UsageError(
                f"{source}: type is {old!r} but rope_type is {new!r}. Engines differ on which wins; keep one."
            )
    known = str(raw.get("model_type")) in transformers.CONFIG_MAPPING
    if not known:
        _check_reads_as_llama(written, source)
    misplaced = _misplaced(raw, written)
    readable = {key: value for key, value in raw.items() if key != misplaced}
    try:
        with quiet(transformers):
            config = _parse(transformers, readable if known else written | {"model_type": "llama"})
            text = config.get_text_config(decoder=True)
            composite = not hasattr(text, "hidden_size") and bool(text.sub_configs)
            layers = [] if composite else _layers(text, known)
            for layer in layers:
                layer.encoding(1)
    except Exception as error:  # Each architecture validates in its own way.
        raise UsageError(f"The config of {source} is not valid: {one_line(error)}") from error
    if composite:
        raise UsageError(f"{source} is made of several transformers, so it has no one RoPE to measure.")
    if text.model_type == "roformer":
        raise UsageError(f"{source} has its RoPE among its weights, with no rotary module that a method could set.")
    if not layers:
        raise no_rope(source)
    return HFConfig(config, written, known, sorted(layers, key=lambda layer: layer.layer_type or ""), misplaced)


def no_rope(source: str | Path) -> UsageError:
    return UsageError(f"{source} has no RoPE: its config gives no layer a rotary embedding.")


def _check_reads_as_llama(written: dict[str, Any], source: str | Path) -> None:
    """Llama's defaults must not stand in for what an unknown model states in words of its own."""
    keys = {key for key in written if re.search("rope|rotary", key)}
    if not keys:
        raise no_rope(source)
    foreign = sorted(keys - {*BLOCKS, "rope_theta", "partial_rotary_factor"})
    absent = sorted({"max_position_embeddings", "hidden_size", "num_attention_heads"} - written.keys())
    if foreign or absent:
        reason = f"only that code can say what {' and '.join(foreign)} mean" if foreign else f"it has no {absent[0]}"
        raise UsageError(
            f"Transformers does not know the model type of {source}, and a model's own code is never run. "
            f"Nor can its config be read as a Llama's: {reason}."
        )


def _misplaced(raw: dict[str, Any], written: dict[str, Any]) -> str | None:
    def kinds(config: dict[str, Any]) -> set[str]:
        named = (str(block.get("rope_type") or block.get("type") or "default") for block in written_blocks(config))
        return {SYNONYMS.get(kind, kind) for kind in named} - {"default"}

    return next((key for key in BLOCKS if kinds({key: raw.get(key)}) - kinds(written)), None)


def _parse(transformers: Any, raw: dict[str, Any]) -> Any:
    """Through a file, since Transformers has its own spelling of infinity there."""
    respelt = copy.deepcopy(raw)
    for block in written_blocks(respelt):  # Not every supported Transformers takes the old name.
        block.update({key: "longrope" for key in ("type", "rope_type") if block.get(key) == "su"})
    with TemporaryDirectory() as folder:
        Path(folder, CONFIG).write_text(json.dumps(respelt), encoding="utf-8")
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def _layers(text: Any, known: bool) -> list[RopeConfig]:
    parameters = getattr(text, "rope_parameters", None) or FIXED_ROPE.get(text.model_type, {})
    switches = not getattr(text, "alibi", False), getattr(text, "use_mem_rope", True)
    if not all(switches) or (text.model_type == "granitemoehybrid" and text.position_embedding_type != "rope"):
        return []
    nested = {name: block for name, block in parameters.items() if isinstance(block, dict)}
    in_use = {name: block for name, block in nested.items() if name in (getattr(text, "layer_types", None) or ())}
    blocks = in_use or nested or {None: parameters}
    return [_layer(text, block, name, known) for name, block in blocks.items() if block]


def _layer(text: Any, parameters: dict[str, Any], layer_type: str | None, known: bool) -> RopeConfig:
    kind, claimed = SYNONYMS.get(parameters["rope_type"], parameters["rope_type"]), _claimed_length(text)
    parameters = parameters | {"rope_type": kind}
    sized = text.per_layer_config[layer_type] if layer_type and getattr(text, "is_heterogeneous", False) else text
    size = getattr(sized, "head_dim", None) or sized.hidden_size // sized.num_attention_heads
    if kind != "proportional":
        size = int(size * parameters.get("partial_rotary_factor", 1))
    trained = _states_original(text, parameters) or _known_length(text) or claimed
    rope = RopeConfig(parameters, size, trained, claimed, layer_type, hasattr(text, "qk_rope_head_dim"))
    _ = rope.geometry  # Its checks name a bad value better than the module's would.
    if own := known and _own_table(text, layer_type, trained + 1):
        rope = replace(rope, rotary_dim=2 * len(own.frequencies))
    if kind == "linear" and not (_states_original(text, parameters) or _known_length(text)):
        unscaled = claimed / rope.factor
        return replace(rope, trained_length=int(unscaled)) if unscaled >= SHORTEST_TRAINED_LENGTH else rope
    if kind == "dynamic" and parameters.get("alpha") and text.model_type.startswith("hunyuan"):  # Not dynamic at all.
        base = Ntk().base(rope.geometry, parameters["alpha"])
        sections = {key: value for key, value in parameters.items() if key.endswith("_section")}
        return replace(rope, parameters=sections | {"rope_type": "default", "rope_theta": base})
    if own and kind == "longrope" and close_frequencies(own, rope.encoding(trained)):
        # Transformers' PhiMoE keeps to its short factors at every length.
        return replace(rope, parameters=parameters | {"long_factor": parameters["short_factor"]})
    return rope


def _states_original(text: Any, parameters: dict[str, Any]) -> int | None:
    return parameters.get("original_max_position_embeddings") or getattr(text, "original_max_position_embeddings", None)


def _claimed_length(text: Any) -> int:
    """RecurrentGemma states no limit, and its attention never spans more than a window."""
    return text.attention_window_size if text.model_type == "recurrent_gemma" else text.max_position_embeddings


def _known_length(text: Any) -> int | None:
    return TRAINED_LENGTHS.get((text.model_type, _claimed_length(text)))


def _own_table(text: Any, layer_type: str | None, length: int) -> Encoding | None:
    from ropebench.models import rotary_modules

    module = rotary_modules.build(text)
    return None if module is None else rotary_modules.read(module, layer_type, length)[0]


@contextmanager
def quiet(transformers: Any) -> Iterator[None]:
    """Hold back Transformers' progress bars, and its advice on configs, which `explain` gives in its own words."""
    before = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    bars = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        transformers.logging.set_verbosity(before)
        if bars:
            transformers.logging.enable_progress_bar()
