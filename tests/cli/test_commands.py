import json

import pytest
import torch
from support import python
from tiny_models import saved_with_tokenizer

import tvm_fp8 as fp8
from tvm_fp8.bench import casts, grids, narrow
from tvm_fp8.bench.networks import NETWORKS, Network
from tvm_fp8.cli import main
from tvm_fp8.model import importing


@pytest.fixture
def run(monkeypatch, capsys):
    def run(*args):
        monkeypatch.setattr("sys.argv", ["tvm-fp8", *map(str, args)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, capsys.readouterr().out

    return run


def in_a_new_process(*args, without):
    return python("import runpy; runpy.run_module('tvm_fp8', run_name='__main__')", *args, without=without)


def test_the_demo_as_json(run, target):
    code, out = run("demo", "--json", "--target", target)
    facts = json.loads(out)
    assert code == 0 and all(0.005 < each["error"] < 0.06 for each in (*facts["runs"], facts["attention"]))
    assert all(each["error"] < each["error_nvfp4"] < 0.2 for each in facts["runs"])
    assert facts["bytes_nvfp4"] < 0.15 * facts["bytes_float32"] < facts["bytes_fp8"]


def test_info_says_what_is_missing_and_how_to_get_it(run):
    found = json.loads(in_a_new_process("info", "--json", without=["torch", "cuda", "onnx"]).stdout)
    assert found["cpu"]["available"] and not found["cuda_compiler"]["available"]
    assert "tvm-fp8[cuda]" in found["cuda_compiler"]["detail"]
    assert "tvm-fp8[onnx]" in found["onnx_import"]["detail"] and found["tuning"]["available"]
    assert ("no NVIDIA GPU" in run("info")[1]) != torch.cuda.is_available()


def test_bench_times_us_beside_the_peers(run, target):
    code, out = run("bench", "--shape", "16,256,512", "--target", target, "--json")
    (result,) = json.loads(out)["results"]
    assert code == 0 and result["shape"] == [16, 256, 512]
    for name, ratio in result["ratios"].items():
        peer, ours = (result["microseconds"][part] for part in name.split("/"))
        assert ratio == pytest.approx(peer / ours)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("flag", "grid", "size"), [("--quantize", "QUANTIZE_GRID", (16, 512)), ("--mlp", "MLP_GRID", (16,))]
)
def test_bench_times_us_beside_torch_compile(run, monkeypatch, flag, grid, size):
    monkeypatch.setattr(grids, grid, [size])
    code, out = run("bench", flag, "--json")
    assert code == 0 and all(ratio > 0 for ratio in json.loads(out)["worst"].values())


@pytest.mark.parametrize(
    "where", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_bench_times_a_whole_model(run, monkeypatch, where):
    small = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2, "num_hidden_layers": 1}
    small["initializer_range"] = 0.1  # with the default, one layer loses less to FP8 than to bfloat16
    monkeypatch.setitem(NETWORKS, "bert-base", Network("BertModel", small, {where: [(2, 64)]}))
    code, out = run("bench", "bert-base", "--target", where, "--json")
    assert code == 0
    (result,) = json.loads(out)["results"]
    ours, *peers = result["milliseconds"].values()
    assert result["ratio"] == pytest.approx(min(peers) / ours) and 0.5 < result["error"] < 1.3
    if where == "cuda":
        assert len(peers) == 2 and 0 < sum(each["microseconds"] for each in result["kernels"]) < 1e4


def test_bench_times_narrow_weights(run, target, monkeypatch):
    monkeypatch.setattr(grids, "CPU_NARROW_GRID", [(1, 64, 128)])
    monkeypatch.setattr(grids, "NARROW_GRIDS", {"few_tokens": [(1, 64, 128)]})
    monkeypatch.setattr(narrow, "time_decoding", lambda: {"1 x 8": 1.0})
    code, out = run("bench", "narrow", "--target", target)
    assert not code and "nvfp4" in out and "Geometric mean" in out


def test_bench_prints_a_table(run):
    assert "Geometric mean" in run("bench", "--shape", "1,256,512", "--target", "llvm")[1]


def test_bench_times_casts(run, target, monkeypatch):
    monkeypatch.setattr(casts, "COUNT", 4096)
    code, out = run("bench", "--casts", "--target", target)
    assert code == 0 and out.count("float8_e4m3fn") == 6


@pytest.mark.gpu
def test_bench_compares_the_paths(run):
    code, out = run("bench", "--paths", "--shape", "16,256,256")
    assert code == 0 and out.count("register") == out.count("direct") == 2


def test_a_cpu_has_no_paths_to_compare(run):
    assert "the target is a CPU" in run("bench", "--paths", "--target", "llvm")[0]


def test_formats_lists_the_limits(run):
    rows = {row["name"]: row for row in json.loads(run("formats", "--json")[1])}
    assert len(rows) == 14 and (rows["float8_e4m3fn"]["max"], rows["tf32"]["max_exact_integer"]) == (
        448,
        2048,
    )
    assert "57344" in run("formats")[1]


def test_compile_a_language_model_from_a_folder(run, tmp_path):
    source, text = saved_with_tokenizer("gpt2", tmp_path / "source"), tmp_path / "text.txt"
    text.write_text("the value of a name is in that object\n" * 12, "utf-8-sig", newline="\r\n")
    options = (
        "--text",
        text,
        "--exclude",
        "*.h.0.*",
        "--activations",
        "none",
        "--weights",
        "16x32",
        "--target",
        "llvm",
        "--json",
    )
    code, out = run("compile", source, "-o", tmp_path / "out", *options)
    result = json.loads(out)
    assert code == 0 and sum(layer["quantized"] for layer in result["layers"]) == 4
    assert result["comparison"]["tokens"] == 108 and 0 < abs(result["comparison"]["perplexity_change"]) < 0.05
    assert fp8.load_model(tmp_path / "out", "llvm")([[1, 2]]).shape == (1, 2, 99)
    assert result["comparison"]["kl_divergence"] > 0
    assert all(layer["sensitivity"] > 0 for layer in result["layers"] if layer["quantized"])
    assert (tmp_path / "out/tokenizer.json").is_file()


def test_quantize_writes_a_checkpoint_and_ranks_its_layers(run, tmp_path):
    source, text = saved_with_tokenizer("square", tmp_path / "source"), tmp_path / "text.txt"
    text.write_text("the value of a name is in that object\n" * 12)
    command = "quantize", source, "-o", tmp_path / "out", "--recipe", "static", "--calibration", text
    code, out = run(*command, "--exclude", "*.q_proj", "--json", "--plot", tmp_path / "layers.png")
    report = json.loads(out)
    assert code == 0 and [layer["quantized"] for layer in report["layers"]] == [False, *[True] * 6, False]
    assert (tmp_path / "layers.png").read_bytes().startswith(b"\x89PNG")
    budget = report["quality"]["kl_divergence"] / 2
    lines = run(*command, "--budget", budget, "--full-report")[1].splitlines()
    assert sum("_proj" in line for line in lines) == 7 and any("kept as it is" in line for line in lines)
    assert len(json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]["ignore"]) > 1


@pytest.mark.parametrize(("flags", "message"), [([], "checked"), (["--no-check"], "planned")])
def test_the_import_is_checked_before_it_is_quantized(run, flags, message, tmp_path, monkeypatch):
    def stopping(text):
        def stop(*_):
            raise RuntimeError(text)

        return stop

    monkeypatch.setattr(importing, "check_import", stopping("checked"))
    monkeypatch.setattr(importing, "make_plan", stopping("planned"))
    source = saved_with_tokenizer("gpt2", tmp_path / "in", depth=1)
    assert run("compile", source, "-o", tmp_path / "out", *flags)[0] == f"error: {message}"


def test_compile_an_encoder(run, tmp_path):
    code, out = run("compile", saved_with_tokenizer("bert", tmp_path / "in"), "-o", tmp_path / "out")
    assert code == 0 and "13 of 13 matmuls quantized" in out and "2 attentions fused" in out
    assert "on 64 samples: 0.99" in out
    assert len(out.splitlines()) <= 24 and "encoder.layer.*.attention.self.query" in out


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["compile", "./nowhere", "-o", "out"], "no config.json"),
        (["compile", "./nowhere", "-o", "latin.txt"], "latin.txt is a file"),
        (["compile", "./nowhere", "-o", "out", "--text", "latin.txt"], "latin.txt is not UTF-8"),
        (["compile", "./nowhere", "-o", "out", "--text", "empty.txt"], "too little text"),
        (["compile", "./nowhere", "-o", "out", "--text", "absent.txt"], "absent.txt"),
        (["compile", "./nowhere", "-o", "out", "--format", "e9m9"], "unknown format"),
        (["compile", "./nowhere", "-o", "out", "--recipe", "int8"], "--recipe must be one of rowwise"),
        (
            ["compile", "./nowhere", "-o", "out", "--recipe", "static", "--activations", "row"],
            "need activations",
        ),
        (["compile", "a.onnx", "-o", "out"], "a.onnx"),
        (["quantize", "./nowhere", "-o", "out", "--calibration", "empty.txt"], "empty.txt holds too little"),
        (["quantize", "./nowhere", "-o", "."], "holds other files"),
        (["compile", "./nowhere", "-o", "out", "--revision", "v2"], "revision goes with a name on the Hub"),
        (["quantize", "./nowhere", "-o", "out", "--revision", "v2"], "revision goes with a name on the Hub"),
        (["tune", "./nowhere", "--work-dir", "out", "--revision", "v2"], "revision goes with a name"),
        (["compile", "./nowhere", "-o", "out", "--target", "cuda:99"], "GPU"),
        (["quantize", "./nowhere", "-o", "out", "--target", "cuda:99"], "GPU"),
        (["bench", "--shape", "1,2"], "three positive numbers"),
        (["bench", "--shape", "9999999,9999999,1"], "do not fit"),
        (["bench", "--mlp", "--target", "llvm"], "--mlp measures a GPU"),
        (["bench", "--calls", "--shape", "1,16,16"], "--shape and --calls do not go together"),
        (["bench", "vit-base", "--target", "llvm"], "bert-base, resnet-50, distilgpt2, not vit-base"),
        (["bench", "models", "--casts"], "bench models takes only --target and --json"),
        (["demo", "--target", "tpu"], "not a target"),
    ],
)
def test_mistakes_get_one_line_and_write_nothing(run, args, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "latin.txt").write_text("déjà vu, once more", "latin-1")
    (tmp_path / "empty.txt").write_text("\n \n")
    code, _ = run(*args)
    assert code.startswith("error: ") and message in code and "\n" not in code
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
@pytest.mark.hub
def test_distilgpt2_keeps_its_perplexity(run, tmp_path):
    code, out = run("compile", "distilbert/distilgpt2", "-o", tmp_path, "--json")
    assert code == 0 and abs(json.loads(out)["comparison"]["perplexity_change"]) < 0.015


@pytest.mark.hub
@pytest.mark.slow
def test_minilm_keeps_its_embeddings(run, tmp_path):
    code, out = run("compile", "sentence-transformers/all-MiniLM-L6-v2", "-o", tmp_path, "--json")
    assert code == 0 and json.loads(out)["comparison"]["cosine_min"] >= 0.99
