"""`export --to gguf`, read back by the gguf package. test_real_servers.py runs the copies."""

import shlex
import tracemalloc
from pathlib import Path

import gguf
import numpy as np
import pytest
from servers import write_gguf

import ropebench
from ropebench import UsageError
from ropebench.results.records import load_run


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("gguf")
    options = {"trained_length": 256, "samples": 1, "tasks": "text", "device": "cpu"}
    ropebench.sweep(methods="linear,mrrope", lengths=512, out=out, **options)
    return out


def copy(run, source="in.gguf", out="out.gguf", method="mrrope"):
    return ropebench.export(run, 512, "gguf", method=method, source=source, out=out)


def contents(path):
    reader = gguf.GGUFReader(path)
    keys = {name: field.contents() for name, field in reader.fields.items() if not name.startswith("GGUF.")}
    return keys, {tensor.name: (tensor.tensor_type, tensor.data.tobytes()) for tensor in reader.tensors}


def small_gguf(path, architecture="llama", tensors=(), **keys):
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in keys.items():
        writer.add_uint32(key, value)
    writer.add_array("tokenizer.ggml.tokens", [b"\xff\xfe", b"text"])
    for name, array, kind in tensors:
        writer.add_tensor(name, array, raw_dtype=kind)
    for write in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file):
        write()
    writer.close()


@pytest.mark.parametrize("alignment", [None, 256])
def test_the_copy_gains_the_table_and_keeps_all_else(run, cli, alignment):
    original = write_gguf(Path("in.gguf"), alignment=alignment).read_bytes()
    words = "--method", "mrrope", "--to", "gguf", "--from", "in.gguf", "--out", "new dir/out.gguf"
    status, line, notes = cli("export", run, "--length", 512, *words)
    assert status == 0 and shlex.split(line) == ["llama-server", "-m", str(Path.cwd() / words[-1]), "-c", "768"]
    assert "PARAMETER num_ctx 768" in notes and Path("in.gguf").read_bytes() == original
    (old_keys, old_tensors), (keys, tensors) = contents("in.gguf"), contents(words[-1])
    encoding = load_run(run).cells["bundled", "mrrope", 512].encoding
    divisors = np.frombuffer(tensors.pop("rope_freqs.weight")[1], np.float32)
    assert 1e4 ** (-np.arange(32) / 32) / divisors == pytest.approx(encoding.frequencies, rel=1e-6)
    assert keys.pop("llama.rope.scaling.attn_factor") == pytest.approx(encoding.attention_factor)
    assert tensors == old_tensors
    assert keys == old_keys | {"llama.context_length": 768, "llama.rope.scaling.type": "none"}


def test_a_files_own_scaling_is_taken_out(run):
    write_gguf(Path("in.gguf"))
    copy(run, out="table.gguf")
    copy(run, "table.gguf", "second.gguf", "linear")
    copy(run, "in.gguf", "first.gguf", "linear")
    assert contents("second.gguf") == contents("first.gguf")


def test_no_file_is_ever_replaced(run):
    write_gguf(Path("in.gguf"))
    Path("link.gguf").symlink_to("in.gguf")
    Path("mine.gguf").write_text("mine")
    Path("folder").mkdir()
    copy(run)
    Path("longer.gguf").write_bytes(Path("out.gguf").read_bytes() + b"more")

    def state():
        return {path: path.stat().st_mtime_ns for path in Path().iterdir()}

    before = state()
    copy(run)
    for out in ("in.gguf", "./link.gguf", "mine.gguf", "longer.gguf", "folder", "mine.gguf/below"):
        with pytest.raises(UsageError, match="another --out"):
            copy(run, out=out)
    with pytest.raises(UsageError, match="is not this export"):
        copy(run, method="linear")
    assert state() == before


def test_a_wrong_or_damaged_file_gets_its_cause(run):
    whole = write_gguf(Path("whole")).read_bytes()
    for name, size in (("empty", 0), ("header", 100), ("cut", len(whole) - 5000)):
        Path(name).write_bytes(whole[:size])
    Path("text").write_text("some words")
    small_gguf("qwen", "qwen2")
    small_gguf("deeper", **{"llama.block_count": 5})
    small_gguf("part", **{"split.count": 2})
    causes = {"qwen": "qwen2, not llama", "deeper": "5, not 4", "part": "--merge", "missing": "no file"}
    for name, cause in (dict.fromkeys(("empty", "header", "cut", "text"), "damaged") | causes).items():
        with pytest.raises(UsageError, match=cause):
            copy(run, name)
    assert not list(Path().glob("*out.gguf*"))


def test_quantized_weights_pass_through_in_bounded_memory(run):
    blocks = np.random.default_rng(0).integers(0, 256, (1 << 12, 34 << 9), np.uint8)
    small_gguf("in.gguf", tensors=[("output.weight", blocks, gguf.GGMLQuantizationType.Q8_0)])
    tracemalloc.start()
    copy(run)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    (tensor, _), tokens = gguf.GGUFReader("out.gguf").tensors, b"\xff\xfe"
    assert peak < blocks.nbytes / 3 and np.array_equal(tensor.data, blocks) and tensor.shape[0] == 32 << 9
    assert tokens in Path("out.gguf").read_bytes()[:1000]
