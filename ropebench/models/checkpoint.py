"""Checkpoints of the small transformer. One with plain RoPE is an ordinary Llama folder."""

from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError
from tokenizers import Tokenizer

from ropebench.errors import UsageError
from ropebench.files import read_json, write_atomically, write_json
from ropebench.models.configs import CONFIG, OWN_MODEL_TYPE
from ropebench.models.positions import Position
from ropebench.models.small import NORM_EPSILON, Shape, Transformer
from ropebench.rope.config import RopeConfig
from ropebench.rope.geometry import Geometry

FORMAT = 1
WEIGHTS, TOKENIZER = "model.safetensors", "tokenizer.json"
# Told the class, Transformers loads a folder of any model type with only a warning. It does not look for this file.
OWN_WEIGHTS = "ropebench.safetensors"
WRITTEN_TYPES = ("default", "linear", "llama3", "yarn", "longrope")

# What the small transformer is, in the words of a Llama config.
LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
LAYERS = {
    "hidden_act": "silu",
    "attention_bias": True,
    "mlp_bias": False,
    "tie_word_embeddings": True,
    "rms_norm_eps": NORM_EPSILON,
}


@dataclass(frozen=True)
class Checkpoint:
    network: Transformer
    rope: RopeConfig
    """The scaling that it was last trained under, if any."""
    tokenizer: Tokenizer


def weights_file(config: dict[str, Any]) -> str:
    return OWN_WEIGHTS if config.get("model_type") == OWN_MODEL_TYPE else WEIGHTS


def save(folder: Path, checkpoint: Checkpoint) -> None:
    network, rope, positions = checkpoint.network, checkpoint.rope, checkpoint.network.positions
    kind: dict[str, Any] = LLAMA
    if positions.position.name != "rope":
        kind = {"model_type": OWN_MODEL_TYPE, "position": asdict(positions.position) | asdict(positions.geometry)}
    weights = {f"model.{name}": tensor.cpu() for name, tensor in network.state_dict().items()}
    write_atomically(folder / weights_file(kind), safetensors.torch.save(weights, {"format": "pt"}))
    write_atomically(folder / TOKENIZER, checkpoint.tokenizer.to_str())
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast"})
    # The config goes last: a folder that has one is complete.
    scaling = {"max_position_embeddings": rope.claimed_length, "rope_parameters": rope.parameters}
    rest = {"bos_token_id": None, "eos_token_id": None, "dtype": "float32", "ropebench_format": FORMAT}
    write_json(folder / CONFIG, kind | LAYERS | asdict(network.shape) | scaling | rest)


def is_native(config: dict[str, Any]) -> bool:
    """Whether a config is of the small transformer, and has not been edited into something else since."""
    parameters = config.get("rope_parameters")
    ours = isinstance(parameters, dict) and "rope_theta" in parameters and parameters.get("rope_type") in WRITTEN_TYPES
    edited = {"rope_scaling", "original_max_position_embeddings", "partial_rotary_factor"} & config.keys()
    edited |= {"partial_rotary_factor", "type"} & set(parameters or ())
    llama = ours and not edited and (LLAMA | LAYERS).items() <= config.items()
    return "ropebench_format" in config and (llama or config.get("model_type") == OWN_MODEL_TYPE)


def read_rope(folder: Path) -> RopeConfig:
    config = read_json(folder / CONFIG)
    if config["ropebench_format"] != FORMAT:
        raise UsageError(f"{folder} was written by a newer ropebench. Upgrade to open it.")
    if missing := [field.name for field in fields(Shape) if not isinstance(config.get(field.name), int)]:
        raise UsageError(f"{folder / CONFIG} is damaged: {missing[0]} must be a whole number.")
    try:
        parameters, claimed = config["rope_parameters"], config["max_position_embeddings"]
        trained = parameters.get("original_max_position_embeddings") or claimed
        rope = RopeConfig(parameters, config["head_dim"], trained, claimed)
        rope.encoding(claimed)
    except (KeyError, TypeError, AttributeError) as error:
        raise UsageError(f"{folder / CONFIG} is damaged: {error}") from error
    return rope


def load(folder: Path) -> Checkpoint:
    config, rope = read_json(folder / CONFIG), read_rope(folder)
    try:
        shape = Shape(**{field.name: config[field.name] for field in fields(Shape)})
        own = config.get("position") or asdict(Position()) | asdict(rope.geometry)
        geometry = Geometry(**{field.name: own[field.name] for field in fields(Geometry)})
        network = Transformer(shape, Position(own["name"], own["share"]), geometry)
        weights = safetensors.torch.load_file(folder / weights_file(config))
        network.load_state_dict({name.removeprefix("model."): tensor for name, tensor in weights.items()})
    except (OSError, SafetensorError, RuntimeError, KeyError, TypeError) as error:
        raise UsageError(f"{folder / weights_file(config)} is damaged, or does not match {CONFIG}: {error}") from error
    return Checkpoint(network, rope, load_tokenizer(folder))


def load_tokenizer(folder: Path) -> Tokenizer:
    try:
        return Tokenizer.from_file(str(folder / TOKENIZER))
    except Exception as error:  # The library raises nothing more specific.
        raise UsageError(f"{folder / TOKENIZER} is missing or damaged: {error}") from error
