"""`ropebench export`: a measured setting, in the words of an engine."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from ropebench.engines import llama_cpp
from ropebench.engines.architectures import GGUF, is_checked
from ropebench.engines.choice import Choice, choose_setting
from ropebench.engines.formats import ANY_GGUF, ENGINES, TARGETS, context_for, forms_for, llama_server
from ropebench.engines.gguf_copy import copy_gguf, open_gguf
from ropebench.errors import UsageError, choose
from ropebench.options import format_length
from ropebench.results.records import Cell


@dataclass(frozen=True)
class Export:
    text: str
    """JSON for Transformers, and otherwise the shell command that starts the server."""
    setting: str
    notes: list[str]


def export(
    folder: str | Path,
    length: str | int,
    to: str,
    *,
    method: str | None = None,
    model: str | None = None,
    source: str | Path | None = None,
    out: str | Path | None = None,
) -> Export:
    """The run's best setting at this length, or that method's. One that the engine cannot run exactly is refused.

    `source` is the command's `--from`, the model as a GGUF file. With `to="gguf"` its copy is written to `out`.
    """
    target = choose("engine", to, TARGETS)
    if target == "gguf" and not (source and out):
        raise UsageError("--to gguf copies a GGUF file of the model. Give it as --from, and name the copy with --out.")
    if target != "gguf" and (out or (source and target != "llama.cpp")):
        raise UsageError("--out goes with --to gguf, and --from with --to gguf or --to llama.cpp.")
    choice = choose_setting(folder, length, method, model)
    info, cell = choice.for_engine(choice.cell)
    if (form := next(forms_for(target, info, cell), None)) is None:
        raise UsageError(_refusal(choice, target))

    notes, context = _measurements(choice), context_for(target, form, cell.length)
    if target == "gguf":
        changes = llama_cpp.gguf_changes(info, form, context)
        assert source and out and changes
        copy_gguf(_absolute(source), copy := _absolute(out), info, changes)
        text = shlex.join(["llama-server", "-m", str(copy), "-c", str(context)])
        notes.append(f'For Ollama, write a Modelfile of two lines:\n  FROM "{copy}"\n  PARAMETER num_ctx {context}')
    elif source:
        open_gguf(_absolute(source), info, GGUF[info.config.model_type].name)
        text = llama_server(info, form, cell.length, str(_absolute(source))) or ""
    else:
        text = ENGINES[target](info, form, cell.length) or ""

    if target == "transformers":
        if form.rope.kind == "dynamic":
            notes.append(
                "Transformers keeps the table of the longest input so far, until one is below the trained length."
            )
        notes.append("Pass these as keyword arguments to AutoConfig.from_pretrained, and the config to the model.")
    elif context > cell.length:
        notes.append(f"The context of {context:,} is the measured length plus room for an answer, which is unmeasured.")
    else:
        notes.append(f"This table ends at {context:,} tokens, so a prompt and its answer must fit in that together.")
    if target == "llama.cpp" and not source:
        notes.append(f"Replace {ANY_GGUF} with your conversion of this model, or name that with --from.")
    if target in ("vllm", "sglang") and Path(info.source).is_absolute() and not Path(info.source).exists():
        notes.append(f"The model is no longer at {info.source}. Put its new place in the command.")
    return Export(text, choice.cell.setting, notes)


def _absolute(path: str | Path) -> Path:
    return Path(path).expanduser().absolute()


def _runs(choice: Choice, target: str, cell: Cell) -> bool:
    return any(forms_for(target, *choice.for_engine(cell)))


def _refusal(choice: Choice, target: str) -> str:
    config, setting = choice.for_engine(choice.cell)[0].config, choice.cell.setting
    if _runs(choice, "transformers", choice.cell):
        if not is_checked(target, config.model_type):
            return (
                f"How {target} treats the RoPE parameters of a {config.model_type} model has not been checked, so no "
                "export is offered. Pass it those of --to transformers, and test the server with `ropebench verify`."
            )
        if target in ("vllm", "sglang") and config.format != "safetensors":
            return f"An export to {target} needs a safetensors checkpoint, and this run measured a {config.format} one."
    text = f"{'A GGUF file' if target == 'gguf' else target} cannot run {setting} exactly."
    if target == "llama.cpp" and _runs(choice, "gguf", choice.cell):
        text += " A copy of your GGUF file can: use --to gguf."
    if other := choice.verdict.best(cell for cell in choice.settings if _runs(choice, target, cell)):
        option = shlex.quote(other.setting)
        return f"{text} The best measured one that it can is {_scores(choice, other)}: add --method {option}."
    return f"{text} Nor any other setting of this run."


def _measurements(choice: Choice) -> list[str]:
    results, cell, judgement = choice.results, choice.cell, choice.verdict.judge(choice.cell)
    reference = format_length(results.info.reference_length)
    notes = [f"At {format_length(cell.length)}: {_scores(choice, cell)}."]
    if (cost := results.of_kind("cost")) and cost.task in cell.results:
        notes.append(f"Short-context cost at {reference}: {results.formatted(cost, cell)} nats per token.")
    else:
        notes.append("Its short-context cost was not measured: that needs the text task.")
    return [*notes, f"Verdict: {judgement.verdict}. Against the reference at {reference}, {judgement.reason}."]


def _scores(choice: Choice, cell: Cell) -> str:
    scores = (f"{each.name} {choice.results.formatted(each, cell, interval=False)}" for each in choice.verdict.metrics)
    return f"{cell.setting} ({', '.join(scores)})"
