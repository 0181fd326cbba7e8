"""samples.jsonl: each question's prompt, the model's answer, and its score."""

import json
from collections.abc import Callable

from ropebench.data.samples import Sample
from ropebench.evaluation.plan import Plan
from ropebench.files import write_atomically
from ropebench.results.records import SAMPLES, Run, read_transcripts

# So much of a prompt's end is also written as text, which is enough to see the question.
ENDING_TOKENS = 64


def write_transcripts(run: Run, plan: Plan, draw: Callable[[int], list[Sample]]) -> None:
    """The lines of the plan's cells are written anew, and those of other cells are kept."""
    lines, planned = [], set()
    for fresh, job in ((cell, job) for cell, jobs in plan for job in jobs):
        cell, task = run.cells.get(fresh.identity, fresh), job.task
        planned.add((*cell.identity, task.name))
        results = cell.results.get(task.name, [])
        for sample, result in zip(draw(len(results)) if results else (), results, strict=False):
            where = {"task": task.name, "setting": cell.setting, "length": cell.length, "model": cell.model}
            for row in task.transcript(sample, job.request(sample), result.response):
                ending = task.model.tokenizer.decode(row["prompt_tokens"][-ENDING_TOKENS:], False)
                lines.append(json.dumps(where | {"sample": sample.index, "prompt_ending": ending} | row) + "\n")
    earlier = read_transcripts(run.folder)
    kept = (row for row in earlier if (row["model"], row["setting"], row["length"], row["task"]) not in planned)
    write_atomically(run.folder / SAMPLES, "".join([*(json.dumps(row) + "\n" for row in kept), *lines]))
