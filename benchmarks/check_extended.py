"""An extended checkpoint outside ropebench: its perplexity in plain Transformers and in llama.cpp, beside its check's.

PYTHONPATH=tests python -m benchmarks.check_extended DIR [--corpus C] [--llama-cpp]

--llama-cpp is for the bundled model, and needs llama-perplexity and llama-server on PATH.
"""

import argparse
import math
import re
import shlex
import subprocess
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers
from servers import llama_server, write_gguf

import ropebench
from ropebench.data.held_out import held_out_samples
from ropebench.data.sources import open_corpus
from ropebench.models.loading import describe_model
from ropebench.results.model_results import open_results
from ropebench.training.model_card import LABEL


@torch.no_grad()
def transformers_perplexity(folder: Path, tokens: torch.Tensor, targets: int) -> float:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    logits = model(tokens[None], use_cache=False, logits_to_keep=targets + 1).logits[0, :-1]
    return math.exp(F.cross_entropy(logits, tokens[-targets:]))


def check_llama_cpp(folder: Path, length: int, text: str, tokens: torch.Tensor, scratch: Path) -> None:
    source, out, prompt = write_gguf(scratch / "converted.gguf", folder), scratch / "long.gguf", scratch / "text.txt"
    line = ropebench.export(folder, length, "gguf", method=LABEL, source=source, out=out).text
    prompt.write_text(2 * text + "\n")  # llama-perplexity wants two chunks of text, and scores the second half of one.
    command = ["llama-perplexity", "-m", out, "-c", length, "-f", prompt, "--chunks", 1, "--no-escape", "--threads", 1]
    log = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True).stderr
    theirs = float(re.search(r"PPL = ([\d.]+)", log)[1])
    ours = transformers_perplexity(folder, tokens, length // 2 - 1)
    print(f"llama.cpp: {theirs:.4f} for Transformers' {ours:.4f} ({theirs / ours - 1:+.3%})", flush=True)
    with llama_server(shlex.split(line)) as url:
        print(ropebench.verify(folder, length, url, method=LABEL).sentence)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--corpus")
    parser.add_argument("--llama-cpp", action="store_true")
    options = parser.parse_args()
    model, results = describe_model(options.folder), open_results(options.folder, None)
    length = model.training["settings"]["length"]
    (sample,), _ = held_out_samples(open_corpus(options.corpus), model.encode, length, 1, [model.training])
    if sample.hash != results.info.samples[0].hash:
        parser.error("The checkpoint was checked on another --corpus.")
    loss, targets = results.totals(results.of_kind("perplexity"), results.settings[LABEL][length])[0]
    tokens = torch.from_numpy(sample.tokens)
    ours, theirs = math.exp(loss / targets), transformers_perplexity(options.folder, tokens, int(targets))
    print(f"Transformers: {theirs:.4f} for the check's {ours:.4f} ({theirs / ours - 1:+.4%})", flush=True)
    if options.llama_cpp:
        text = model.tokenizer.decode(sample.tokens.tolist())
        with tempfile.TemporaryDirectory() as scratch:
            check_llama_cpp(options.folder, length, text, torch.tensor(model.encode(2 * text)[:length]), Path(scratch))


if __name__ == "__main__":
    main()
