"""`generate`, `stream` and their commands, on a small Llama with a token for each byte."""

import gc
import io
import json
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import scipy.stats
import torch
from decoders import CONTEXT, byte_tokenizer, compiled, decoder, errors, logprobs_at, prompts_of
from support import python

import tvm_fp8 as fp8
from tvm_fp8.cli import app
from tvm_fp8.runtime import cuda

TOKENIZER, ENDS, HELLO = byte_tokenizer(), [257, 33, 130], [{"role": "user", "content": "héllo"}]


@pytest.fixture(scope="module")
def original():
    model = decoder("llama", vocab_size=258)
    model.generation_config.eos_token_id = ENDS
    return model


@pytest.fixture(scope="module")
def checkpoint(original, tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    original.save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def model(checkpoint, target):
    return compiled(checkpoint, target)


@pytest.fixture(scope="module")
def saved(model, tmp_path_factory):
    model.save(folder := tmp_path_factory.mktemp("saved"))
    return folder


def scheduler_of(model):
    return model._generator().engine().scheduler


def by_transformers(original, ids, **options):
    return original.generate(torch.tensor([ids]), do_sample=False, **options)[0, len(ids) :].tolist()


def test_each_form_of_prompt_gets_what_transformers_generates(model, original):
    chat = TOKENIZER.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    ids = prompts_of(*range(3, 12))
    prompts = ["Once upon", HELLO, np.array(ids[0]), torch.tensor(ids[1]), *ids[2:]]
    replies = model.generate(prompts, max_new_tokens=60)
    for prompt, reply in zip([TOKENIZER.encode("Once upon"), chat, *ids], replies, strict=True):
        expected = by_transformers(original, prompt, max_new_tokens=60)
        assert reply.tokens == expected and reply.finish == ("stop" if expected[-1] in ENDS else "length")
        assert reply.text == TOKENIZER.decode([each for each in expected if each not in ENDS], True)
    assert len({each.tokens[-1] for each in replies if each.finish == "stop"}) > 1
    assert "length" in {each.finish for each in replies} and model.generate([]) == []


def test_a_stop_string_and_a_stream(model):
    options = {"max_new_tokens": 80, "temperature": 0.7, "seed": 3}
    (whole,) = model.generate(["abc"], **options)
    assert "".join(pieces := list(model.stream("abc", **options))) == whole.text and len(pieces) > 3
    stop = [each for each in whole.text if each.isascii()][3]
    (cut,) = model.generate(["abc"], stop=stop, **options)
    assert (cut.text, cut.finish) == (whole.text.partition(stop)[0], "stop")
    assert cut.tokens == whole.tokens[: whole.tokens.index(TOKENIZER.encode(stop)[-1]) + 1]
    assert "".join(model.stream("abc", stop=[stop], **options)) == cut.text and len(cut.logprobs) == len(
        cut.tokens
    )


def test_a_reply_depends_on_no_neighbour_and_on_no_earlier_request(model, original, saved, target):
    prompts, options = prompts_of(*range(1, 150, 7)), {"temperature": 1.0, "top_p": 0.9, "seed": 5}
    together = model.generate(prompts, 40, **options)
    assert errors(original, prompts, together).abs().max() < 1e-4
    small = fp8.load_model(saved, target, cache_tokens=CONTEXT)
    for replies in (
        small.generate(prompts[::-1], 40, **options)[::-1],
        model.generate(prompts, 40, **options),
    ):
        assert [each.tokens for each in replies] == [each.tokens for each in together]
    with ThreadPoolExecutor(4) as threads:
        apart = threads.map(lambda prompt: model.generate([prompt], 40, **options)[0].tokens, prompts)
        assert list(apart) == [each.tokens for each in together]
    assert small._generator().cache.pages == 13
    assert model.generate(prompts, 40, **options | {"seed": 6}) != together


def test_the_cache_grows_under_a_stream_that_is_waiting(saved, original, target):
    model, prompts = fp8.load_model(saved, target), prompts_of(*[150] * 30)
    expected, stream = model.generate(["abc"], 50)[0].text, model.stream("abc", 50)
    first, pages = next(stream), model._generator().cache.pages
    assert errors(original, prompts, model.generate(prompts, 3)).abs().max() < 1e-4
    assert first + "".join(stream) == expected and model._generator().cache.pages > pages


def test_the_copies_of_a_prompt_sample_its_distribution(model, original):
    replies = model.generate([[1, 2, 3]] * 3000, 1, temperature=2.0, top_k=12, seed=0)
    top = (logprobs_at(original, [1, 2, 3], replies[0])[0] / 2).topk(12)
    seen = torch.bincount(torch.tensor([each.tokens[0] for each in replies]), minlength=258)[top.indices]
    assert scipy.stats.chisquare(seen, 3000 * top.values.softmax(0)).pvalue > 1e-3


def test_a_reply_ends_with_the_context(model):
    (reply,) = model.generate(prompts_of(CONTEXT - 2), 10**9)
    assert (len(reply.tokens), reply.finish) == (2, "length")


@pytest.mark.parametrize(
    ("prompts", "options", "error", "reason"),
    [
        ("text", {}, TypeError, "must be a list, even of one prompt"),
        ([1, 2], {}, TypeError, "must be a list, even of one prompt"),
        (HELLO, {}, TypeError, "must be a list, even of one prompt"),
        (["a", ""], {}, ValueError, "prompt 1 is empty"),
        ([[]], {}, ValueError, "prompt 0 is empty"),
        ([None], {}, TypeError, "prompt 0 must be a string"),
        (["\ud800"], {}, ValueError, "surrogates not allowed"),
        ([[1, 258]], {}, ValueError, "token id 258, but the model knows only 0 to 257"),
        ([[-1]], {}, ValueError, "token id -1"),
        ([[1, 2.0]], {}, TypeError, "holds a float"),
        ([[{"content": "a"}]], {}, ValueError, "message 0 of prompt 0 must be a dict with a 'role'"),
        ([[1] * CONTEXT], {}, ValueError, f"{CONTEXT} tokens, and the model's context of {CONTEXT}"),
        ([[1] * 60], {"max_new_tokens": 6}, ValueError, "cache of 65 tokens, and there is room for 64"),
        (["a"], {"max_new_tokens": 0}, ValueError, "max_new_tokens must be at least 1"),
        (["a"], {"max_new_tokens": 2.5}, TypeError, "max_new_tokens must be a whole number"),
        (["a"], {"temperature": -1}, ValueError, "temperature must be"),
        (["a"], {"temperature": float("nan")}, ValueError, "temperature must be"),
        (["a"], {"top_k": 0}, ValueError, "top_k must be at least 1"),
        (["a"], {"top_p": 0}, ValueError, "top_p must be above 0"),
        (["a"], {"top_p": 1.5}, ValueError, "top_p must be above 0"),
        (["a"], {"seed": "1"}, TypeError, "seed must be"),
        (["a"], {"stop": [""]}, ValueError, "empty string"),
        (["a"], {"stop": 7}, TypeError, "stop must hold strings"),
    ],
)
def test_bad_requests_are_refused_before_any_work(prompts, options, error, reason, with_a_small_cache):
    with pytest.raises(error, match=reason):
        with_a_small_cache.generate(prompts, **{"max_new_tokens": 5} | options)
    assert with_a_small_cache._generator()._engine is None


@pytest.fixture(scope="module")
def with_a_small_cache(checkpoint):
    return compiled(checkpoint, "llvm", cache_tokens=64)


def test_what_needs_a_tokenizer_or_more_memory_says_so(original, saved):
    model = compiled(original, "llvm")
    for call in (
        lambda: model.generate(["a"]),
        lambda: model.generate([[1]], stop="a"),
        lambda: model.stream([1]),
    ):
        with pytest.raises(ValueError, match="tokenizer"):
            call()
    assert model.generate([[1]], 2)[0].text is None
    with pytest.raises(ValueError, match="cache_tokens must be at least 1"):
        fp8.load_model(saved, cache_tokens=0)
    with pytest.raises(MemoryError, match="room for only"):
        fp8.load_model(saved, "llvm", cache_tokens=10**12).generate([[1]])


def test_logits_that_overflow_are_an_error_for_that_request_alone(target):
    original = decoder("llama", vocab_size=258)
    original.model.embed_tokens.weight.data[250] = torch.inf
    model = compiled(original, target)
    with pytest.raises(FloatingPointError, match="NaN or infinity after 40 tokens"):
        model.generate([[1] * 20, [250] * 40])
    assert errors(original, [[1] * 20], model.generate([[1] * 20], 3)).abs().max() < 1e-4


def test_ctrl_c_and_a_dropped_stream_free_their_pages(model, monkeypatch):
    expected, stream = model.generate(["abc"], 30), model.stream("abc", 30)
    next(stream)
    assert scheduler_of(model).pages.in_use
    del stream
    assert not scheduler_of(model).pages.in_use

    def interrupted(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(scheduler_of(model), "record", interrupted)
        model.generate(["abc"] * 500)
    assert not scheduler_of(model).pages.in_use and not scheduler_of(model).waiting
    assert model.generate(["abc"], 30)[0].tokens == expected[0].tokens


@pytest.mark.slow
def test_memory_is_flat_over_2000_requests(saved, target):
    model = fp8.load_model(saved, target, cache_tokens=1024)

    def used(seeds):
        for seed in seeds:
            model.generate(prompts_of(17 + seed % 50, seed=seed), 3, temperature=1.0)
        gc.collect()
        arena = sum(each.shape[0] for each in model._generator().engine()._runner._arena.blocks.values())
        return np.array([tracemalloc.get_traced_memory()[0], psutil.Process().memory_info().rss, arena])

    tracemalloc.start()
    try:
        before = used(range(200))
        assert (used(range(200, 2200)) - before <= [2**18, 2**24, 0]).all()
    finally:
        tracemalloc.stop()


@pytest.mark.gpu
def test_a_decoding_step_is_one_replay_that_is_queued_before_the_last_has_been_read(checkpoint, monkeypatch):
    model, calls = compiled(checkpoint, "cuda"), []
    (expected,) = model.generate(["abc"], 9)
    for kind, name in ((cuda.Graph, "replay"), (cuda.Event, "wait")):
        real = getattr(kind, name)
        monkeypatch.setattr(kind, name, lambda *args, name=name, real=real: calls.append(name) or real(*args))
    assert model.generate(["abc"], 9) == [expected]
    assert calls == ["replay", "wait"] * 8 + ["wait"]


def test_a_saved_model_generates_without_torch(model, saved, target):
    code = "import runpy; runpy.run_module('tvm_fp8', run_name='__main__')"
    arguments = "generate", saved, "héllo", "--chat", "--json", "--max-new-tokens", "20", "--target", target
    result = python(code, *arguments, without=["torch", "transformers"])
    (expected,) = model.generate([HELLO], 20)
    assert (found := json.loads(result.stdout))["tokens"] == expected.tokens and found[
        "text"
    ] == expected.text
    assert "Compiling for generation" in result.stderr and "tokens a second" in result.stderr


def test_a_chat_carries_its_turns(model, saved, target, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("héllo\n\nand more\n"))
    app(["chat", str(saved), "--max-new-tokens", "12", "--target", target], standalone_mode=False)
    first = model.generate([HELLO], 12)[0].text
    messages = [*HELLO, {"role": "assistant", "content": first}, {"role": "user", "content": "and more"}]
    printed = capsys.readouterr()
    assert (
        printed.out == f"{first}\n{model.generate([messages], 12)[0].text}\n"
        and "tokens a second" in printed.err
    )


def test_an_fp8_checkpoint_generates_with_its_own_weights(checkpoint, target, tmp_path):
    fp8.torch.quantize_checkpoint(checkpoint, tmp_path / "fp8", "weight-only")
    model, prompts = compiled(tmp_path / "fp8", target, None, dtype="float32"), prompts_of(4, 40)
    assert sum(each.quantized for each in model.report.layers) == 14
    in_torch = fp8.torch.load_checkpoint(tmp_path / "fp8")
    assert errors(in_torch, prompts, model.generate(prompts, 20)).abs().max() < 1e-3
