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
