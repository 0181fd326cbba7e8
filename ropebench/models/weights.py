"""Loading weights through Transformers: whole or not at all, from no pickle, and never with a model's own code."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import nn

from ropebench.errors import UsageError, require
from ropebench.kernels.matmul import Linear
from ropebench.models import configs, gguf_files, memory, precision, sources
from ropebench.models.model import Model
from ropebench.models.sources import Source

PURPOSE = "Loading this model"
# Stored tensors that text never passes through: other modalities, other heads, speculative layers, and old buffers.
IDLE_WEIGHTS = re.compile(
    r"vision|visual|image|audio|speech|talker|projector|multi_modal|(^|\.)(mtp|v_head|value_head|score)[._]"
    r"|(inv_freq|_cached|masked_bias|causal_mask|\.(attn|attention)\.bias|position_ids|\.(k|v|kv)_scale)$"
)
TOWERS = re.compile("vision|visual|audio")


def weight_bytes(found: Source, dtype: torch.dtype | None) -> int:
    if found.gguf:
        return gguf_files.parameter_count(found.gguf) * (dtype or torch.float32).itemsize
    return memory.weight_bytes(found.weights(), dtype)


def load_weights(
    found: Source, resolved: configs.HFConfig, model: Model, device: torch.device, dtype: torch.dtype | None
) -> Any:
    transformers = require("transformers", PURPOSE)
    if not found.weights():
        raise sources.no_safetensors(found.name)
    if model.config.quantization and not found.gguf:
        _check_quantization(found.name, model.config.quantization)
    with loading(found.name), _without_adapter(found) as folder:
        if found.gguf:
            options = {"gguf_file": found.gguf.name, "quantization_config": _dequantizing(transformers)}
        else:
            options = {"use_safetensors": True}
        if rooms := memory.spread(found.name, weight_bytes(found, dtype), device):
            require("accelerate", "Spreading a model over several GPUs")
            options |= {"device_map": "balanced", "max_memory": rooms}
        elif model.config.quantization and not found.gguf:  # Quantized weights cannot be moved afterwards.
            options |= {"device_map": device}
        network, report = _auto_class(transformers, resolved, found.name).from_pretrained(
            folder,
            config=resolved.config,
            dtype=dtype or "auto",
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # So that the report names them.
            **options,
        )
    _check_whole(found, network, report, resolved.text)
    if found.adapter:
        network = _apply_adapter(network, found.adapter, found.name)
    for name, module in network.named_modules():
        if type(module) is nn.Linear:
            module.__class__ = Linear
        elif isinstance(module, transformers.PreTrainedModel) and TOWERS.search(name.rpartition(".")[2]):
            for parameter in module.parameters():  # Text never reaches them, and a long input needs the memory.
                parameter.data = parameter.new_empty(0)
    return (network if "device_map" in options else network.to(device)).eval().requires_grad_(False)


def _dequantizing(transformers: Any) -> Any:
    """Otherwise newer Transformers would fetch kernels from the Hub, and run them."""
    return transformers.GgufConfig(dequantize=True) if hasattr(transformers, "GgufConfig") else None


@contextmanager
def loading(what: str) -> Iterator[None]:
    try:
        with configs.quiet(require("transformers", PURPOSE)):
            yield
    except UsageError:
        raise
    except Exception as error:  # A damaged file can fail in any of several libraries.
        raise UsageError(f"Cannot load {what}: {configs.one_line(error)}") from error


@contextmanager
def _without_adapter(found: Source) -> Iterator[Path]:
    """The folder of the weights, less any adapter, which Transformers would load unchecked and even from a pickle."""
    if not (found.folder / sources.ADAPTER_CONFIG).exists():
        yield found.folder
        return
    with TemporaryDirectory() as links:
        for path in found.folder.iterdir():
            if path.name != sources.ADAPTER_CONFIG:
                Path(links, path.name).symlink_to(path.absolute())
        yield Path(links)


def _auto_class(transformers: Any, resolved: configs.HFConfig, name: str) -> Any:
    config = resolved.config
    if config.is_encoder_decoder:
        raise UsageError(f"{name} is an encoder-decoder, and only causal language models are measured.")
    # Emu3's class for text alone does not find the head of a whole checkpoint.
    causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and config.model_type != "emu3"
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not causal:
        return transformers.AutoModelForImageTextToText
    if not causal:
        raise UsageError(
            f"{name} is a {config.model_type}, which Transformers does not run as a causal language model."
        )
    return transformers.AutoModelForCausalLM


def _check_quantization(name: str, method: str) -> None:
    """Transformers loads the weights of a method that it does not know as if they were not quantized."""
    known = require("transformers.quantizers.auto", PURPOSE).AUTO_QUANTIZER_MAPPING
    if not any(key == method or key.startswith(f"{method}_") for key in known):
        raise UsageError(
            f"{name} is quantized with {method}, which Transformers cannot load. Use the original weights, "
            "or measure it on a server with --url."
        )


def _check_whole(found: Source, network: Any, report: dict[str, Any], text: Any) -> None:
    """Transformers fills in what is missing at random, and drops what it has no place for."""
    layers = getattr(text, "num_hidden_layers", 0)
    extra = range(layers, layers + (getattr(text, "num_nextn_predict_layers", 0) or 0))

    def needed(keys: Any) -> list[str]:
        speculative = tuple(f"layers.{index}." for index in extra)
        return sorted(key for key in keys if not IDLE_WEIGHTS.search(key) and not any(s in key for s in speculative))

    if missing := needed(report["missing_keys"]):
        raise UsageError(f"The weights of {found.name} lack {missing[0]}. It is not a whole language model.")
    if misshapen := needed(key for key, *_ in report["mismatched_keys"]):
        raise UsageError(f"The weights of {found.name} do not fit its config: {misshapen[0]} has another shape.")
    if unused := needed(report["unexpected_keys"]):
        cause = "Its config describes a smaller or another model."
        if "scale" in unused[0].rpartition(".")[2]:
            cause = "It is quantized in a way that its config does not declare to Transformers."
        raise UsageError(f"{found.name} has weights that would be left unused, such as {unused[0]}. {cause}")
    held = set(network.state_dict(keep_vars=True).values())  # Tied weights count once.
    if found.gguf and gguf_files.parameter_count(found.gguf) > sum(x.numel() for x in held):
        raise UsageError(f"{found.name} has tensors that Transformers would leave unused. Use the original model.")


def _apply_adapter(network: Any, folder: Path, name: str) -> Any:
    peft = require("peft", "Loading an adapter")
    with loading(f"the adapter {name}"):
        settings = peft.PeftConfig.from_pretrained(str(folder))
        if settings.is_prompt_learning or getattr(settings, "alora_invocation_tokens", None):
            raise UsageError(f"{name} is an adapter that acts on the prompt, and only those on weights are measured.")
        settings.inference_mode = True
        wrapped = peft.PeftModel(network, settings)
        report = wrapped.load_adapter(str(folder), "default", torch_device="cpu")
        if unfit := [*report.unexpected_keys, *report.missing_keys]:
            raise UsageError(f"The adapter {name} does not fit its base model, as at {min(unfit)}.")
        # Added to 16-bit or quantized weights, a small update would be rounded away.
        exact = network.dtype == torch.float32 and not precision.stays_quantized(network)
        return wrapped.merge_and_unload() if exact else wrapped.get_base_model()
