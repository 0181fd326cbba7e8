"""How far past its trained length does a RoPE model still work, and with which setting?"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.4.0"

# The public names. Each is imported on first use, so that `--help` and `plot` start without torch.
if TYPE_CHECKING:
    from ropebench.analysis.decay import decay as decay
    from ropebench.distributed import joined as joined
    from ropebench.engines.export import export as export
    from ropebench.engines.verify import verify as verify
    from ropebench.errors import UsageError as UsageError
    from ropebench.evaluation.sweep import sweep as sweep
    from ropebench.factor_search.recommend import recommend as recommend
    from ropebench.factor_search.search import search as search
    from ropebench.kernels.attention import attention as attention
    from ropebench.kernels.inputs import KVCache as KVCache
    from ropebench.kernels.inputs import Placement as Placement
    from ropebench.kernels.rotation import apply_rope as apply_rope
    from ropebench.models.backend import Probe as Probe
    from ropebench.models.backend import Questions as Questions
    from ropebench.models.explanation import explain as explain
    from ropebench.models.generation import generate as generate
    from ropebench.models.lm_eval import lm_eval_model as lm_eval_model
    from ropebench.models.rotary import RotaryEmbedding as RotaryEmbedding
    from ropebench.plotting import plot as plot
    from ropebench.plugins import load_plugin as load_plugin
    from ropebench.plugins import register as register
    from ropebench.results.compare import compare as compare
    from ropebench.results.records import Metric as Metric
    from ropebench.rope.catalog import parse_method as parse_method
    from ropebench.rope.encoding import Band as Band
    from ropebench.rope.encoding import Encoding as Encoding
    from ropebench.rope.encoding import PositionMap as PositionMap
    from ropebench.rope.encoding import alibi as alibi
    from ropebench.rope.geometry import Geometry as Geometry
    from ropebench.rope.method import Method as Method
    from ropebench.tasks.questions import Puzzle as Puzzle
    from ropebench.tasks.questions import Question as Question
    from ropebench.tasks.questions import QuestionTask as QuestionTask
    from ropebench.tasks.task import Task as Task
    from ropebench.training.extend import extend as extend
    from ropebench.training.train import train as train

_MODULES = {
    "analysis.decay": ("decay",),
    "distributed": ("joined",),
    "engines.export": ("export",),
    "engines.verify": ("verify",),
    "errors": ("UsageError",),
    "evaluation.sweep": ("sweep",),
    "factor_search.recommend": ("recommend",),
    "factor_search.search": ("search",),
    "kernels.attention": ("attention",),
    "kernels.inputs": ("KVCache", "Placement"),
    "kernels.rotation": ("apply_rope",),
    "models.backend": ("Probe", "Questions"),
    "models.explanation": ("explain",),
    "models.generation": ("generate",),
    "models.lm_eval": ("lm_eval_model",),
    "models.rotary": ("RotaryEmbedding",),
    "plugins": ("load_plugin", "register"),
    "plotting": ("plot",),
    "results.compare": ("compare",),
    "results.records": ("Metric",),
    "rope.catalog": ("parse_method",),
    "rope.encoding": ("Band", "Encoding", "PositionMap", "alibi"),
    "rope.geometry": ("Geometry",),
    "rope.method": ("Method",),
    "tasks.questions": ("Puzzle", "Question", "QuestionTask"),
    "tasks.task": ("Task",),
    "training.extend": ("extend",),
    "training.train": ("train",),
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}
__all__ = sorted(_HOMES)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ropebench' has no attribute {name!r}")
    return globals().setdefault(name, getattr(import_module(f"ropebench.{_HOMES[name]}"), name))
