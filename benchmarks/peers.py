"""A sweep as it is done with Transformers alone. `benchmarks.whole_sweep` writes the job and starts this.

    python -m benchmarks.peers stock|tuned JOB.json RESULT.json

stock   as research scripts do it: a reload for each method, `labels=` over all logits, one `generate` for each needle
tuned   as an expert would: one load, no cache, the scored logits only, and all the needles in one pass

Both are handed ready tokens, so neither pays for reading or tokenizing text.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoConfig, AutoModelForCausalLM

RUN, CUE = 12, 4
FASTEST_FIRST = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]


def load(location: str | Path, overrides: dict[str, Any], dtype: torch.dtype, device: torch.device) -> Any:
    config = AutoConfig.from_pretrained(location, **overrides)
    return AutoModelForCausalLM.from_pretrained(location, config=config, dtype=dtype).to(device)


def rescale(model: Any, location: str | Path, overrides: dict[str, Any]) -> None:
    rotary = type(model.base_model.rotary_emb)(AutoConfig.from_pretrained(location, **overrides))
    model.base_model.rotary_emb = rotary.to(model.device)


def last_logits(model: Any, ids: torch.Tensor, count: int) -> torch.Tensor:
    """Those that predict the last `count` tokens."""
    with sdpa_kernel(FASTEST_FIRST, set_priority=True):
        return model(ids[None], use_cache=False, logits_to_keep=count + 1).logits[0, :-1].float()


def tuned(
    model: Any, text: torch.Tensor, needles: torch.Tensor | None, targets: int, count: int = 0
) -> dict[str, float]:
    scores = {"loss": F.cross_entropy(last_logits(model, text, targets), text[-targets:]).item()}
    if needles is not None:
        hits = last_logits(model, needles, count * RUN).argmax(-1) == needles[-count * RUN :]
        scores["retrieval"] = hits.view(count, RUN)[:, CUE:].float().mean().item()
    return scores


def stock(
    model: Any, text: torch.Tensor, needles: torch.Tensor | None, targets: int, count: int = 0
) -> dict[str, float]:
    labels = text.clone()
    labels[:-targets] = -100
    scores = {"loss": model(text[None], labels=labels[None]).loss.item()}
    if needles is not None:
        hits = []
        for run in needles[-count * RUN :].view(count, RUN):
            prompt = torch.cat([needles[: -count * RUN], run[:CUE]])[None]
            options = {"max_new_tokens": RUN - CUE, "min_new_tokens": RUN - CUE, "do_sample": False}
            answer = model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)
            hits.append(answer[0, CUE - RUN :] == run[CUE:])
        scores["retrieval"] = torch.cat(hits).float().mean().item()
    return scores


@torch.inference_mode()
def main(peer: str, job_file: str, result_file: str) -> None:
    job, results, model, seconds = json.loads(Path(job_file).read_text()), [], None, 0.0
    dtype, device = getattr(torch, job["dtype"]), torch.device(job["device"])
    for cell in job["cells"]:
        if peer == "stock" or model is None:
            model = load(job["location"], cell["overrides"], dtype, device)
        else:
            rescale(model, job["location"], cell["overrides"])
        started = time.perf_counter()
        for sample in job["inputs"][str(cell["length"])]:
            text, needles = (
                torch.tensor(sample[task], device=device) if task in sample else None for task in ("text", "needle")
            )
            results.append({"stock": stock, "tuned": tuned}[peer](model, text, needles, job["targets"], job["needles"]))
        seconds += time.perf_counter() - started
    Path(result_file).write_text(json.dumps({"results": results, "seconds": seconds}))


if __name__ == "__main__":
    main(*sys.argv[1:])
