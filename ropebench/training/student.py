"""A Transformers model that is its own teacher: as published, or with LoRA on its attention and a learnable table.

The model's own layers run. Only the cos and sin that its rotary module returns are replaced, and the key weights are
an ordinary additive attention mask.
"""

import copy
import gc
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ropebench.errors import require
from ropebench.kernels.attention import attention
from ropebench.kernels.inputs import Placement
from ropebench.kernels.matmul import Linear
from ropebench.models import configs, rotary_modules
from ropebench.models.checks import Unsupported, failure_means, row_errors
from ropebench.models.configs import HFConfig
from ropebench.models.rotary_modules import TableFormat
from ropebench.rope.config import RopeConfig
from ropebench.rope.encoding import Encoding

RANK = 16
ATTENTION = "ropebench_student"
# A change of frequency turns a pair in proportion to its speed, so those with a shorter wavelength learn more slowly.
FULL_RATE_WAVELENGTH = 256
# A layer keeps at least this many activations of the model's width for each token.
KEPT_WIDTHS = 12
# The teacher's, the student's and their gradient.
LOGIT_COPIES = 3
CHECKED_TOKENS = 48
# Of the logits' spread. A wrong table or an ignored mask gives far more.
TOLERANCES = {torch.float32: 2e-3, torch.bfloat16: 0.08}


class Table(nn.Module):
    """Each pair's frequency and the attention factor, as the logarithms of their change since the start."""

    frequencies: Tensor
    shares: Tensor

    def __init__(self, start: Encoding) -> None:
        super().__init__()
        self.attention_factor = start.attention_factor
        self.register_buffer("frequencies", torch.tensor(start.frequencies, dtype=torch.float64))
        self.register_buffer("shares", (math.tau / self.frequencies / FULL_RATE_WAVELENGTH).clamp(max=1))
        self.log_factors = nn.Parameter(torch.zeros(len(start.frequencies)))
        self.log_attention_factor = nn.Parameter(torch.zeros(()))

    def _current(self) -> tuple[Tensor, Tensor]:
        frequencies = self.frequencies * torch.exp(-self.shares * self.log_factors)
        return frequencies, self.attention_factor * self.log_attention_factor.double().exp()

    def forward(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """cos and sin, each (..., pairs), in float64."""
        frequencies, attention_factor = self._current()
        angles = positions[..., None] * frequencies
        return attention_factor * angles.cos(), attention_factor * angles.sin()

    def encoding(self) -> Encoding:
        frequencies, attention_factor = self._current()
        return Encoding(tuple(frequencies.tolist()), attention_factor.item())


class Student(nn.Module):
    def __init__(self, model: Any, table: Table, table_format: TableFormat) -> None:
        """`model` is PEFT's."""
        super().__init__()
        self.model, self.table, self.table_format = model, table, table_format

    def forward(self, tokens: Tensor, positions: Tensor, bias: Tensor | None, rows: Tensor) -> Tensor:
        """The logits of some rows of one input. `bias` is (queries, keys), and takes the causal mask's place."""
        cos, sin = self.table(positions[None])
        tables = self.table_format.arrange(cos, sin, self.model.dtype)
        # With no mask, Transformers would take each jump in the positions for the start of another sequence.
        mask = torch.ones_like(tokens)[None] if bias is None else bias.to(self.model.dtype)[None, None]
        with _rotary_modules_returning(self.model, tables):
            return _logits(self.model, tokens, rows, position_ids=positions[None], attention_mask=mask)

    @torch.no_grad()
    def teacher(self, tokens: Tensor, rows: Tensor) -> Tensor:
        """The published model's logits, with the tokens at positions 0, 1, 2 and so on."""
        with self.model.disable_adapter():
            return _logits(self.model, tokens, rows)

    def save(self, folder: Path, rope: RopeConfig) -> None:
        """Merge the adapter into the weights, for good, and write them with a config that states `rope`."""
        merged = self.model.merge_and_unload()
        _state(merged.config, rope)
        with configs.quiet(require("transformers", "extend")):
            merged.save_pretrained(folder)


def check_architecture(resolved: HFConfig, length: int) -> None:
    """Refuse what the config alone shows that short inputs cannot train."""
    text = resolved.text
    if text is not resolved.config:
        raise Unsupported("is more than a language model, and only those are trained.")
    if getattr(text, "quantization_config", None):
        raise Unsupported("is quantized, and the adapter is merged into unquantized weights. Extend the original.")
    kinds, window = set(getattr(text, "layer_types", None) or ()), getattr(text, "sliding_window", None)
    if others := kinds - {configs.FULL, configs.SLIDING}:
        raise Unsupported(f"has layers of the kind {min(others)}, for which a short input cannot stand for a long one.")
    if window and window < length and kinds != {configs.FULL}:
        raise Unsupported(f"has a sliding window of {window:,} tokens, which the gaps in a short input would distort.")
    if resolved.swept.layer_type or resolved.swept.kind == "proportional":
        raise Unsupported("has RoPE parameters that one table of rotating pairs for all layers cannot state.")


def needed_bytes(config: Any, dtype: torch.dtype, tokens: int, rows: int) -> int:
    """A floor. Beside the weights, training keeps activations and some rows' logits, and the check a second model."""
    transformers = require("transformers", "extend")
    with torch.device("meta"), configs.quiet(transformers):
        weights = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters() * dtype.itemsize
    activations = KEPT_WIDTHS * config.hidden_size * config.num_hidden_layers * tokens * dtype.itemsize
    return weights + max(weights, activations + LOGIT_COPIES * rows * config.vocab_size * torch.float32.itemsize)


def load_student(
    folder: Path, config: Any, rope: RopeConfig, device: torch.device, dtype: torch.dtype, seed: int
) -> Student:
    """The checkpoint under `rope`, with an adapter that changes nothing yet.

    It is refused unless it gives the logits that plain Transformers gives under a config that states `rope`.
    """
    if (rotary := rotary_modules.build(config)) is None:
        raise Unsupported("has no rotary module whose table could be replaced.")
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.randint(config.vocab_size, (CHECKED_TOKENS,), generator=generator).to(device)
    positions = torch.linspace(0, rope.claimed_length - 1, CHECKED_TOKENS, device=device).long()
    # Plain Transformers gets every other token. Ours gets all, with the rest masked out, and so agrees only if
    # everything that mixes tokens obeys the mask.
    kept = torch.arange(0, CHECKED_TOKENS, 2, device=device)
    visible = torch.eye(CHECKED_TOKENS, dtype=torch.bool, device=device)
    visible[:, kept] = True
    with torch.no_grad(), failure_means(f"does not run in Transformers with {rope.kind} RoPE"):
        scaled = _load(folder, _state(copy.deepcopy(config), rope), device, dtype)
        options = {"position_ids": positions[None, kept], "attention_mask": torch.ones_like(kept)[None]}
        expected = _logits(scaled, tokens[kept], kept // 2, **options)
        del scaled

    model = _load(folder, config, device, dtype)
    if device.type == "cpu":
        transformers = require("transformers", "extend")
        transformers.AttentionInterface.register(ATTENTION, _attend)
        with configs.quiet(transformers):  # A model that takes no other attention keeps its own.
            model.set_attn_implementation(ATTENTION)
    table = Table(rope.encoding(rope.claimed_length)).to(device)
    with torch.no_grad(), failure_means("does not run with our cos, sin and attention mask"):
        student = Student(_with_adapter(model, generator), table, rotary_modules.read(rotary, None, CHECKED_TOKENS)[1])
        logits = student(tokens, positions, visible.tril().float().log(), kept)
        difference = row_errors(logits, expected).nan_to_num(math.inf).median().item()
    if not difference <= TOLERANCES[dtype]:
        advice = "" if dtype == torch.float32 else " Try --dtype float32."
        raise Unsupported(
            f"gives logits under our table and attention mask that differ from those of plain Transformers by "
            f"{difference:.1e} of their spread.{advice}"
        )
    return student


def _state(config: Any, rope: RopeConfig) -> Any:
    config.rope_parameters, config.max_position_embeddings = dict(rope.parameters), rope.claimed_length
    if getattr(config, "original_max_position_embeddings", None):  # It wins over that among the parameters.
        config.original_max_position_embeddings = rope.trained_length
    if getattr(config, "head_dim", 0) is None:  # Transformers' scaled tables fail on Mixtral's null.
        config.head_dim = config.hidden_size // config.num_attention_heads
    return config


def _load(folder: Path, config: Any, device: torch.device, dtype: torch.dtype) -> Any:
    transformers = require("transformers", "extend")
    gc.collect()  # A model that was dropped holds its memory until its reference cycles are found.
    options = {"config": config, "dtype": dtype, "use_safetensors": True, "trust_remote_code": False}
    with configs.quiet(transformers):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = Linear
    return model.to(device).eval().requires_grad_(False)


def _with_adapter(model: nn.Module, generator: torch.Generator) -> Any:
    projections = [
        f"{path}.{name}"
        for path, module in model.named_modules()
        if type(module).__name__.endswith("Attention")
        for name, child in module.named_children()
        if isinstance(child, nn.Linear)
    ]
    if not projections:
        raise Unsupported("has no linear projections in its attention for LoRA to adapt.")
    peft = require("peft", "extend")
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules=projections)).eval()
    for name, value in adapted.named_parameters():
        if "lora_A" in name:
            value.copy_(torch.randn(value.shape, generator=generator) / math.sqrt(value.shape[1]))
    return adapted


@contextmanager
def _rotary_modules_returning(model: nn.Module, tables: object) -> Iterator[None]:
    modules = (module for module in model.modules() if rotary_modules.is_rotary(type(module)))
    hooks = [module.register_forward_hook(lambda *_: tables) for module in modules]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()


def _attend(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Our attention on rotated q and k. Unlike SDPA with a mask, it skips the keys that follow a query."""
    bias = None if attention_mask is None else attention_mask[0].squeeze(0)
    placement = Placement(Encoding(()), k.shape[2], q.device, bias=bias)
    scale, softcap, sinks = map(options.get, ("scaling", "softcap", "s_aux"))
    return attention(q, k, v, placement, scale=scale, softcap=softcap, sinks=sinks).transpose(1, 2).contiguous(), None


def _logits(model: Any, tokens: Tensor, rows: Tensor, **options: Tensor) -> Tensor:
    return model(input_ids=tokens[None], logits_to_keep=rows, use_cache=False, **options).logits[0].float()
