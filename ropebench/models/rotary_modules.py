"""A Transformers model's own rotary modules: reading the table that one holds, and giving tables in its format."""

import inspect
import re
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ropebench.rope.encoding import Encoding

_NAME, _OTHER_MODALITY = re.compile("Rotary.*Embedding"), re.compile("Vision(?!Text)|Audio|Image|DiT")


def is_rotary(kind: type) -> bool:
    return bool(_NAME.search(kind.__name__))


def build(text_config: Any) -> nn.Module | None:
    """The rotary module that a language model with this config would have. It needs no weights."""
    try:
        code = import_module(type(text_config).__module__.replace(".configuration_", ".modeling_"))
    except ImportError:
        return None
    kinds = [kind for kind in vars(code).values() if isinstance(kind, type) and is_rotary(kind)]
    configs = {
        kind: config.annotation for kind in kinds if (config := inspect.signature(kind).parameters.get("config"))
    }
    made_for_it = [kind for kind, config in configs.items() if config is type(text_config)]
    candidates = made_for_it or [kind for kind in configs if not _OTHER_MODALITY.search(kind.__name__)]
    return candidates[0](text_config) if candidates else None


@dataclass(frozen=True)
class TableFormat:
    """How a module lays out the cos and sin of its pairs."""

    parts: Literal["cos-sin", "sin-cos", "complex"]
    columns: Literal["once", "halves", "interleaved"]
    always_float32: bool

    def arrange(self, cos: Tensor, sin: Tensor, dtype: torch.dtype) -> Any:
        """What the module would return for tables of (batch, length, pairs), in a model that runs in `dtype`."""
        if self.parts == "complex":
            return torch.complex(cos.float(), sin.float())
        tables = [table.to(torch.float32 if self.always_float32 else dtype) for table in (cos, sin)]
        if self.columns == "halves":
            tables = [torch.cat([table, table], -1) for table in tables]
        elif self.columns == "interleaved":
            tables = [table.repeat_interleave(2, -1) for table in tables]
        return tuple(tables if self.parts == "cos-sin" else reversed(tables))


@torch.no_grad()
def read(module: nn.Module, layer_type: str | None, length: int) -> tuple[Encoding, TableFormat]:
    """The table that a module on the CPU gives an input of this length. Its angles at position 1 are its frequencies.

    Some modules remember the longest input that they have seen, so pass a new one each time.
    """
    follows_length = hasattr(module, "rope_type")  # The others look positions up in a table that ends.
    positions = torch.tensor([[0, 1, length - 1] if follows_length else [0, 1]])
    kind = [layer_type] if "layer_type" in inspect.signature(module.forward).parameters else []
    output, narrow = (module(torch.zeros(1, dtype=dtype), positions, *kind) for dtype in (torch.float32, torch.half))
    parts: Literal["cos-sin", "sin-cos", "complex"]
    if isinstance(output, Tensor):
        parts, turned = "complex", output[0, 1].to(torch.complex128)
    else:
        parts = "cos-sin" if output[0][0, 0].all() else "sin-cos"
        cos, sin = output if parts == "cos-sin" else reversed(output)
        turned = torch.complex(cos[0, 1].double(), sin[0, 1].double())
    columns: Literal["once", "halves", "interleaved"] = "once"
    if torch.equal(*turned.tensor_split(2)):
        columns, turned = "halves", turned[: len(turned) // 2]
    elif torch.equal(turned[::2], turned[1::2]):
        columns, turned = "interleaved", turned[::2]
    table = Encoding(tuple(turned.angle().tolist()), turned.abs().mean().item())
    return table, TableFormat(parts, columns, narrow[0].dtype != torch.half)
