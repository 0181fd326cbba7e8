"""What a run records of a model's config."""

from typing import Any

from attrs import field

from ropebench.files import record


@record
class ModelConfig:
    """The fields of a model's config that position depends on, and its size."""

    model_type: str
    max_position_embeddings: int
    nested: bool
    """Whether they stand in a `text_config`."""
    layout: str
    hidden_size: int = 0
    vocab_size: int = 0
    num_hidden_layers: int = 0
    rope_parameters: dict[str, Any] = field(factory=dict)
    original_max_position_embeddings: int | None = None
    num_attention_heads: int = 0
    length_keys: dict[str, int] = field(factory=dict)
    """The config's other keys that limit the length, at which a server would stop."""
    unstated_head_dim: int | None = None
    """The size of a head, where the config has `head_dim: null`."""
    format: str = "safetensors"
    """Or `gguf`, or `peft` for an adapter."""
    base_model: str | None = None
    """What an adapter was put on."""
    revision: str | None = None
    """On the Hub, as the user named it."""
    commit: str | None = None
    quantization: str | None = None
    attention: str = "ropebench"
    """Whose attention ran: ours, or that of `transformers`, under which only tables can be measured."""
    attention_reason: str | None = None
    """Why ours did not."""
