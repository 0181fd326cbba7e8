"""Real servers on loopback, and the bundled model as a GGUF file for them."""

import json
import os
import socket
import subprocess
import time
from contextlib import contextmanager

import gguf
import httpx
from safetensors.numpy import load_file

from ropebench.models.configs import BUNDLED

START_SECONDS = 60


def add_bundled_vocabulary(writer, folder=BUNDLED, splitting="gpt-2"):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitting)
    writer.add_token_list(sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get))
    writer.add_token_merges([" ".join(pair) for pair in tokenizer["model"]["merges"]])
    writer.add_add_bos_token(False)
    for add in (writer.add_bos_token_id, writer.add_eos_token_id):  # It has neither, and the default is a comma.
        add(tokenizer["model"]["vocab"]["Ā"])


def write_gguf(path, folder=BUNDLED, alignment=None):
    """A checkpoint of the small transformer, without any scaling that its config states."""
    config = json.loads((folder / "config.json").read_text())
    writer = gguf.GGUFWriter(path, "llama")
    if alignment:
        writer.add_custom_alignment(alignment)
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_parameters"]["rope_theta"])
    add_bundled_vocabulary(writer, folder)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(folder / "model.safetensors").items():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates adjacent dimensions.
            halves = tensor.reshape(config["num_attention_heads"], 2, config["head_dim"] // 2, -1)
            tensor = halves.swapaxes(1, 2).reshape(tensor.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def quantized(source, out, kind):
    subprocess.run(["llama-quantize", source, out, kind, "1"], check=True, capture_output=True)
    return out


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def _running(command, port, ready, environment=None):
    url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + START_SECONDS
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(list(map(str, command)), env=environment, **quiet) as process:
        try:
            while not _answers(url + ready):
                assert process.poll() is None and time.monotonic() < deadline, f"{command} did not start"
                time.sleep(0.05)
            yield url
        finally:
            process.terminate()


def _answers(url):
    try:
        return httpx.get(url, trust_env=False, verify=False).is_success
    except httpx.TransportError:
        return False


def llama_server(words):
    """Start a command line that begins with llama-server, and yield its URL."""
    port = free_port()
    return _running([*words, "--host", "127.0.0.1", "--port", port, "--threads", 1, "--offline"], port, "/health")


@contextmanager
def ollama(home):
    """Yield its URL, and a function that makes a model from the text of a Modelfile."""
    port = free_port()
    own = {"HOME": str(home), "OLLAMA_MODELS": str(home / "models"), "OLLAMA_HOST": f"127.0.0.1:{port}"}
    environment = {"PATH": os.environ["PATH"], "OLLAMA_NO_CLOUD": "1", **own}

    def create(name, modelfile):
        (home / "Modelfile").write_text(f"{modelfile}\nPARAMETER num_thread 1\n")
        subprocess.run(["ollama", "create", name], cwd=home, env=environment, check=True, capture_output=True)

    with _running(["ollama", "serve"], port, "/api/version", environment) as url:
        yield url, create
