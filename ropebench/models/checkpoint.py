"""Checkpoints of the small transformer: ordinary Llama folders, plus a record of their training."""

from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError
from tokenizers import Tokenizer

from ropebench.errors import UsageError
from ropebench.files import read_json, write_atomically, write_json
from ropebench.models.configs import CONFIG
from ropebench.models.small import NORM_EPSILON, Shape, Transformer
from ropebench.rope.geometry import Geometry

FORMAT = 1
WEIGHTS, TOKENIZER, TRAINING = "model.safetensors", "tokenizer.json", "training.json"

# What the small transformer is, in the words of a Llama config.
ARCHITECTURE = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_act": "silu",
    "attention_bias": True,
    "mlp_bias": False,
    "tie_word_embeddings": True,
    "rms_norm_eps": NORM_EPSILON,
}


def save(folder: Path, network: Transformer, geometry: Geometry, tokenizer: Tokenizer) -> None:
    weights = {f"model.{name}": tensor.cpu() for name, tensor in network.state_dict().items()}
    write_atomically(folder / WEIGHTS, safetensors.torch.save(weights, {"format": "pt"}))
    write_atomically(folder / TOKENIZER, tokenizer.to_str())
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast"})
    # The config goes last: a folder that has one is complete.
    positions = {
        "max_position_embeddings": geometry.trained_length,
        "rope_parameters": {"rope_type": "default", "rope_theta": geometry.base},
    }
    rest = {"bos_token_id": None, "eos_token_id": None, "dtype": "float32", "ropebench_format": FORMAT}
    write_json(folder / CONFIG, ARCHITECTURE | asdict(network.shape) | positions | rest)


def is_native(config: dict[str, Any]) -> bool:
    """Whether a config is of the small transformer, and has not been edited into something else since."""
    unscaled = set(config.get("rope_parameters") or ()) == {"rope_type", "rope_theta"} and "rope_scaling" not in config
    return "ropebench_format" in config and unscaled and ARCHITECTURE.items() <= config.items()


def load(folder: Path) -> tuple[Transformer, Geometry, Tokenizer]:
    config = read_json(folder / CONFIG)
    if config["ropebench_format"] != FORMAT:
        raise UsageError(f"{folder} was written by a newer ropebench. Upgrade to open it.")
    try:
        shape = Shape(**{field.name: config[field.name] for field in fields(Shape)})
        geometry = Geometry(shape.head_dim, config["rope_parameters"]["rope_theta"], config["max_position_embeddings"])
        network = Transformer(shape)
        weights = safetensors.torch.load_file(folder / WEIGHTS)
        network.load_state_dict({name.removeprefix("model."): tensor for name, tensor in weights.items()})
    except (OSError, SafetensorError, RuntimeError, KeyError, TypeError) as error:
        raise UsageError(f"{folder / WEIGHTS} is damaged, or does not match {CONFIG}: {error}") from error
    return network, geometry, load_tokenizer(folder)


def load_tokenizer(folder: Path) -> Tokenizer:
    try:
        return Tokenizer.from_file(str(folder / TOKENIZER))
    except Exception as error:  # The library raises nothing more specific.
        raise UsageError(f"{folder / TOKENIZER} is missing or damaged: {error}") from error
