"""Finding a model's config, and what it says about position once Transformers has resolved it."""

import copy
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ropebench.errors import UsageError, require
from ropebench.files import read_json
from ropebench.rope.config import RopeConfig

BUNDLED_NAME = "bundled"
BUNDLED = Path(__file__).parent / "bundled"
CONFIG = "config.json"
# The small transformer with any positions but plain RoPE. Transformers must not take it for a Llama.
OWN_MODEL_TYPE = "ropebench"
FULL, SLIDING = "full_attention", "sliding_attention"
# Old spellings of a rope_type.
SYNONYMS = {"su": "longrope", "mrope": "default"}


def local_path(source: str | Path) -> Path | None:
    """The file or folder that `source` names, or None if it is a name on the Hugging Face Hub."""
    path = BUNDLED if source == BUNDLED_NAME else Path(source).expanduser()
    if str(source) and path.exists():
        return path
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", str(source)) or path.suffix == ".json":
        raise UsageError(f"There is no file or folder {source}, and it is not a Hugging Face name.")
    return None


@contextmanager
def fetching(source: str | Path) -> Iterator[Any]:
    """Yield the Hub's client, and turn its failures into one message."""
    hub = require("huggingface_hub", "Downloading a model")
    try:
        yield hub
    except Exception as error:  # Refusals and network failures share no base class.
        reason = next(iter(str(error).strip().splitlines()), "").partition(" (Request ID")[0]
        raise UsageError(
            f"{source} is not a local path, and could not be fetched from Hugging Face ({type(error).__name__}: "
            f"{reason}). Check the name; for a gated model, run `hf auth login`."
        ) from error


def read_config(source: str | Path) -> dict[str, Any]:
    """The config of a file, a folder or a Hub name, as it is written."""
    path = local_path(source)
    if path is None:
        with fetching(source) as hub:
            path = Path(hub.hf_hub_download(str(source), CONFIG))
    if path.is_dir() and not (path / CONFIG).is_file():
        raise UsageError(f"{source} has no {CONFIG}. If its training was interrupted, repeat that command to finish.")
    return read_json(path / CONFIG if path.is_dir() else path)


@dataclass(frozen=True)
class HFConfig:
    config: Any
    """Transformers' object for the whole model."""
    written: dict[str, Any]
    """The language model's part of the config, as it is written."""
    known: bool
    """False if Transformers does not know the model, and its config was read as a Llama's."""
    layers: list[RopeConfig]

    @property
    def text(self) -> Any:
        return self.config.get_text_config()

    @property
    def swept(self) -> RopeConfig:
        """The table that a method replaces: that of the layers which see the whole input."""
        return next((layer for layer in self.layers if layer.layer_type == FULL), self.layers[0])


def written_blocks(written: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Each dictionary of RoPE parameters in a config as it is written."""
    for block in (written.get("rope_scaling"), written.get("rope_parameters")):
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
    no_rope = UsageError(f"{source} has no RoPE: its config gives no rotary parameters.")
    if not known and not any("rope" in key for key in written):
        raise no_rope
    try:
        with quiet(transformers):
            kind = transformers.CONFIG_MAPPING[raw["model_type"] if known else "llama"]
            config = kind.from_dict(_respelt(raw if known else written))
            text = config.get_text_config()
            parameters = getattr(text, "rope_parameters", None) or {}
            nested = {name: block for name, block in parameters.items() if isinstance(block, dict)}
            layers = [_layer(text, block, name) for name, block in (nested or {None: parameters}).items() if block]
            for layer in layers:
                layer.encoding(1)
    except Exception as error:  # Each architecture validates in its own way.
        raise UsageError(f"The config of {source} is not valid: {' '.join(str(error).split())}") from error
    if not layers or getattr(text, "alibi", False):
        raise no_rope
    return HFConfig(config, written, known, sorted(layers, key=lambda layer: layer.layer_type or ""))


def _respelt(config: dict[str, Any]) -> dict[str, Any]:
    """A copy with `su` spelt `longrope`, since not every supported Transformers takes the old name."""
    result = copy.deepcopy(config)
    for block in written_blocks(result):
        block.update({key: "longrope" for key in ("type", "rope_type") if block.get(key) == "su"})
    return result


def _layer(text: Any, parameters: dict[str, Any], layer_type: str | None) -> RopeConfig:
    parameters = parameters | {"rope_type": SYNONYMS.get(parameters["rope_type"], parameters["rope_type"])}
    sized = text.per_layer_config[layer_type] if layer_type and getattr(text, "is_heterogeneous", False) else text
    size = getattr(sized, "head_dim", None) or sized.hidden_size // sized.num_attention_heads
    if parameters["rope_type"] != "proportional":
        size = int(size * parameters.get("partial_rotary_factor", 1))
    claimed = text.max_position_embeddings
    trained = parameters.get("original_max_position_embeddings") or getattr(
        text, "original_max_position_embeddings", None
    )
    return RopeConfig(parameters, size, trained or claimed, claimed, layer_type)


@contextmanager
def quiet(transformers: Any) -> Iterator[None]:
    """Hold back Transformers' progress bars, and its advice on configs, which `explain` gives in its own words."""
    before = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    bars = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(before)
        if bars:
            transformers.logging.enable_progress_bar()
