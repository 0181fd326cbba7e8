"""Which model types each engine is known to run with other RoPE parameters, by Transformers' `model_type`.

Read in the source of vLLM 0.36.0, SGLang 1.0.1 and llama.cpp of May 2026 (build 9222), whose types
benchmarks/check_llama_cpp.py also runs. A type that is missing here has not been checked, and gets no export: an engine
that ignores a setting does so without a word.
"""

from dataclasses import dataclass

# These pass `rope_parameters` on whole, or run Transformers' own rotary module.
VLLM = {
    *("llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "qwen3_next", "gpt_neox", "phi"),
    *("phi3", "gemma", "gemma2", "gemma3_text", "cohere", "cohere2", "glm", "glm4", "glm4_moe", "granite"),
    *("granitemoe", "olmo", "olmo2", "olmo3", "olmoe", "smollm3", "stablelm", "starcoder2", "ernie4_5", "falcon"),
    *("ernie4_5_moe", "hunyuan_v1_dense", "seed_oss", "nemotron", "apertus", "arcee", "lfm2"),
}

# These hand `get_rope` the base and nothing else.
SGLANG_BASE_ONLY = {
    *("mixtral", "phi", "gemma", "gemma2", "gemma3_text", "olmo", "stablelm", "starcoder2", "granitemoe"),
    *("persimmon", "dbrx"),
}
SGLANG = SGLANG_BASE_ONLY | {
    *("llama", "mistral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "phi3", "cohere", "cohere2", "glm4"),
    *("glm4_moe", "granite", "olmo2", "olmoe", "ernie4_5_moe", "apertus", "arcee"),
}

FREQUENCY_FACTORS = ("rope_freqs.weight",)
LONG_AND_SHORT_FACTORS = ("rope_factors_long.weight", "rope_factors_short.weight")


@dataclass(frozen=True)
class GGUFArchitecture:
    name: str
    """`general.architecture`, and the prefix of the model's keys."""
    tables: tuple[str, ...] = ()
    """The tensors from which it reads a divisor for each pair."""
    takes_flags: bool = True
    """False if its local layers read RoPE from the file, whatever the command line says."""


GGUF = {
    **dict.fromkeys(("llama", "mistral", "mixtral"), GGUFArchitecture("llama", FREQUENCY_FACTORS)),
    **{name: GGUFArchitecture(name, FREQUENCY_FACTORS) for name in ("granite", "granitemoe", "apertus", "arcee")},
    **{
        name: GGUFArchitecture(name)
        for name in (
            *("qwen2", "qwen3", "gemma", "cohere2", "glm4", "olmo", "olmo2", "olmoe", "smollm3", "stablelm"),
            *("starcoder2", "ernie4_5", "falcon", "seed_oss", "nemotron", "dbrx", "lfm2"),
        )
    },
    "ministral3": GGUFArchitecture("mistral3", FREQUENCY_FACTORS),
    "llama4_text": GGUFArchitecture("llama4", FREQUENCY_FACTORS, takes_flags=False),
    "phi3": GGUFArchitecture("phi3", LONG_AND_SHORT_FACTORS),
    "gemma2": GGUFArchitecture("gemma2", takes_flags=False),
    "gemma3_text": GGUFArchitecture("gemma3"),
    "gpt_neox": GGUFArchitecture("gptneox"),
    "qwen2_moe": GGUFArchitecture("qwen2moe"),
    "qwen3_moe": GGUFArchitecture("qwen3moe"),
    "qwen3_next": GGUFArchitecture("qwen3next"),
    "phi": GGUFArchitecture("phi2"),
    "cohere": GGUFArchitecture("command-r"),
    "olmo3": GGUFArchitecture("olmo2"),
    "glm": GGUFArchitecture("chatglm"),
    "glm4_moe": GGUFArchitecture("glm4moe"),
    "ernie4_5_moe": GGUFArchitecture("ernie4_5-moe"),
    "hunyuan_v1_dense": GGUFArchitecture("hunyuan-dense"),
}


def is_checked(engine: str, model_type: str) -> bool:
    checked = {"vllm": VLLM, "sglang": SGLANG, "llama.cpp": set(GGUF), "gguf": set(GGUF)}
    return engine == "transformers" or model_type in checked[engine]
