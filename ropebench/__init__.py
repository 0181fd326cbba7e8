"""How far past its trained length does a RoPE model still work, and with which setting?"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

if TYPE_CHECKING:
    from ropebench.analysis.decay import decay as decay
    from ropebench.distributed import joined as joined
    from ropebench.engines.export import export as export
    from ropebench.errors import UsageError as UsageError
    from ropebench.evaluation.sweep import sweep as sweep
    from ropebench.factor_search.recommend import recommend as recommend
    from ropebench.factor_search.search import search as search
    from ropebench.kernels.attention import attention as attention
    from ropebench.kernels.inputs import KVCache as KVCache
    from ropebench.kernels.inputs import Placement as Placement
    from ropebench.kernels.rotation import apply_rope as apply_rope
    from ropebench.models.explanation import explain as explain
    from ropebench.models.generation import generate as generate
    from ropebench.models.rotary import RotaryEmbedding as RotaryEmbedding
    from ropebench.plugins import register as register
    from ropebench.report.plots import plot as plot
    from ropebench.rope.catalog import parse_method as parse_method
    from ropebench.rope.encoding import Encoding as Encoding
    from ropebench.rope.encoding import alibi as alibi
    from ropebench.rope.geometry import Geometry as Geometry
    from ropebench.rope.method import Method as Method
    from ropebench.tasks.task import Probe as Probe
    from ropebench.tasks.task import Task as Task
    from ropebench.training.train import train as train

# Imported on first use, so that `--help` and `plot` start without torch.
_HOMES = {
    "UsageError": "errors",
    "sweep": "evaluation.sweep",
    "attention": "kernels.attention",
    "KVCache": "kernels.inputs",
    "RotaryEmbedding": "models.rotary",
    "Placement": "kernels.inputs",
    "apply_rope": "kernels.rotation",
    "generate": "models.generation",
    "explain": "models.explanation",
    "export": "engines.export",
    "plot": "report.plots",
    "parse_method": "rope.catalog",
    "Encoding": "rope.encoding",
    "alibi": "rope.encoding",
    "Geometry": "rope.geometry",
    "train": "training.train",
    "decay": "analysis.decay",
    "search": "factor_search.search",
    "recommend": "factor_search.recommend",
    "joined": "distributed",
    "register": "plugins",
    "Method": "rope.method",
    "Task": "tasks.task",
    "Probe": "tasks.task",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ropebench' has no attribute {name!r}")
    return globals().setdefault(name, getattr(import_module(f"ropebench.{_HOMES[name]}"), name))
