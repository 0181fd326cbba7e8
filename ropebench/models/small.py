"""The small transformer: Llama's architecture and parameter names, over our attention function."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ropebench.kernels.attention import attention
from ropebench.kernels.inputs import KVCache, Placement
from ropebench.kernels.matmul import Linear, linear
from ropebench.models.chunking import activation_checkpoint, chunked
from ropebench.models.positions import Position, Positions
from ropebench.rope.geometry import Geometry

NORM_EPSILON = 1e-6


@dataclass(frozen=True)
class Shape:
    """The fields are named as in a Llama config."""

    num_hidden_layers: int
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    vocab_size: int


class SelfAttention(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.head_dim = shape.head_dim
        self.q_proj = Linear(shape.hidden_size, shape.num_attention_heads * shape.head_dim)
        self.k_proj = Linear(shape.hidden_size, shape.num_key_value_heads * shape.head_dim)
        self.v_proj = Linear(shape.hidden_size, shape.num_key_value_heads * shape.head_dim)
        self.o_proj = Linear(shape.num_attention_heads * shape.head_dim, shape.hidden_size)

    def forward(self, x: Tensor, last: int, placement: Placement, kernel: str, cache: KVCache | None) -> Tensor:
        projected = self.q_proj(x[:, -last:]), self.k_proj(x), self.v_proj(x)
        q, k, v = (heads.unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for heads in projected)
        return self.o_proj(attention(q, k, v, placement, kernel=kernel, cache=cache).transpose(1, 2).flatten(2))


class SwiGlu(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.gate_proj = Linear(shape.hidden_size, shape.intermediate_size, bias=False)
        self.up_proj = Linear(shape.hidden_size, shape.intermediate_size, bias=False)
        self.down_proj = Linear(shape.intermediate_size, shape.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Layer(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(shape.hidden_size, NORM_EPSILON)
        self.self_attn = SelfAttention(shape)
        self.post_attention_layernorm = nn.RMSNorm(shape.hidden_size, NORM_EPSILON)
        self.mlp = SwiGlu(shape)

    def forward(self, x: Tensor, last: int, placement: Placement, kernel: str, cache: KVCache | None) -> Tensor:
        x = x[:, -last:] + self.self_attn(self.input_layernorm(x), last, placement, kernel, cache)
        return chunked(lambda piece: piece + self.mlp(self.post_attention_layernorm(piece)), x)


class Transformer(nn.Module):
    def __init__(self, shape: Shape, position: Position, geometry: Geometry) -> None:
        super().__init__()
        self.shape = shape
        self.embed_tokens = nn.Embedding(shape.vocab_size, shape.hidden_size)
        self.layers = nn.ModuleList(Layer(shape) for _ in range(shape.num_hidden_layers))
        self.norm = nn.RMSNorm(shape.hidden_size, NORM_EPSILON)
        # Last, so that the other weights start alike under every encoding.
        self.positions = Positions(position, geometry, shape.hidden_size, shape.num_attention_heads)

    def forward(
        self, tokens: Tensor, last: int, placement: Placement, kernel: str, caches: Sequence[KVCache] = ()
    ) -> Tensor:
        """Final states (batch, last, width) of the `last` tokens of (batch, length). The top layer skips the rest."""
        past = caches[0].length if caches else 0
        x = self.positions(self.embed_tokens(tokens), placement.positions[:, past : past + tokens.shape[1]])
        searching = placement.logit_scale is not None
        for index, layer in enumerate(self.layers):
            wanted = last if layer is self.layers[-1] else x.shape[1]
            inputs = x, wanted, placement.for_layer(index), kernel, caches[index] if caches else None
            x = activation_checkpoint(layer, *inputs) if searching else layer(*inputs)
        return self.norm(x)

    def logits(self, states: Tensor) -> Tensor:
        return linear(states, self.embed_tokens.weight)

    @torch.no_grad()
    def initialise(self, seed: int) -> None:
        generator = torch.Generator().manual_seed(seed)
        for name, parameter in self.named_parameters():
            if name.endswith(("bias", "o_proj.weight", "down_proj.weight")):
                parameter.zero_()
            elif parameter.ndim == 2 and not name.startswith("positions."):
                deviation = 0.05 if name == "embed_tokens.weight" else (3 * parameter.shape[1]) ** -0.5
                parameter.normal_(std=deviation, generator=generator)
        for block in (module for module in self.modules() if isinstance(module, SelfAttention)):
            # Equal query and key biases make each head start out attending to near tokens. Copying needs such a
            # head, and without them it does not form within a CPU's budget.
            bias = block.k_proj.bias.normal_(std=0.7, generator=generator).view(-1, 1, block.head_dim)
            block.q_proj.bias.view(len(bias), -1, block.head_dim).copy_(bias)
        if self.positions.limit:
            self.positions.table.normal_(std=0.05, generator=generator)
