"""Prompts and replies as text, against transformers' tokenizer."""

import pytest
from decoders import TEMPLATE, byte_tokenizer
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models

from tvm_fp8.generation.text import GrowingText, Tokenizer
from tvm_fp8.importers.decoder import Decoder

THEIRS = byte_tokenizer()


def ours(template=TEMPLATE):
    return Tokenizer(THEIRS.backend_tokenizer.to_str(), Decoder((), template, THEIRS.special_tokens_map))


def streamed(tokenizer, tokens, stop=()):
    growing, pieces = GrowingText(tokenizer, stop), []
    for count, token in enumerate(tokens, 1):
        growing.add(token)
        if growing.has_stopped:
            return pieces, growing.text, count
        pieces.append(growing.text[sum(map(len, pieces)) : growing.settled()])
    growing.end()
    return pieces, growing.text, len(tokens)


@given(st.text(st.characters(exclude_characters="\ufffd", exclude_categories=["Cs"])))
def test_no_piece_holds_a_broken_character(text):
    pieces, whole, _ = streamed(ours(), THEIRS.encode(text, add_special_tokens=False))
    assert "".join(pieces) == whole == text


@given(st.lists(st.integers(0, 257)))
def test_any_tokens_stream_as_they_decode(tokens):
    assert streamed(ours(), tokens)[1] == THEIRS.decode(tokens, skip_special_tokens=True)


@given(st.text("abé", max_size=30), st.lists(st.text("abé", min_size=1, max_size=4), min_size=1, max_size=3))
def test_it_stops_where_transformers_does_and_never_shows_the_stop_string(text, stop):
    tokens = THEIRS.encode(text, add_special_tokens=False)
    pieces, whole, count = streamed(ours(), tokens, stop)
    ends = [n for n in range(len(tokens) + 1) if any(each in THEIRS.decode(tokens[:n]) for each in stop)]
    seen = THEIRS.decode(tokens[:count])
    assert count == min(ends, default=len(tokens)) and whole.startswith("".join(pieces))
    assert whole == seen[: min((seen.find(each) for each in stop if each in seen), default=None)]


def test_sentencepiece_keeps_its_spaces_around_special_tokens():
    words = ["<s>", "▁a", "▁b", "<0xC3>", "<0xA9>"]
    backend = Backend(models.WordLevel({word: nth for nth, word in enumerate(words)}, "<s>"))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    backend.add_special_tokens(["<s>"])
    pieces, *_ = streamed(Tokenizer(backend.to_str(), Decoder()), [1, 0, 2, 3, 4, 3, 4, 1])
    assert pieces == ["a", "", " b", "", "é", "", "é", " a"]


@pytest.mark.parametrize(
    "template",
    [
        TEMPLATE,
        "{% for m in messages %}\n  {% if loop.last %}{% break %}{% endif %}\n{{ m | tojson }}{% endfor %}",
        "{% generation %}{{ messages[0].content }}{% endgeneration %}{{ tools is none }}",
        "{{ messages | tojson(indent=2) }}{{ strftime_now('%Y') }}",
    ],
)
def test_a_chat_is_what_transformers_makes_of_it(template):
    messages = [{"role": role, "content": "{{ 7 * 7 }} <é>"} for role in ("user", "assistant", "user")]
    expected = THEIRS.apply_chat_template(messages, chat_template=template, add_generation_prompt=True)
    assert ours(template).encode_chat(messages) == expected["input_ids"]


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
    ],
)
def test_a_template_that_fails_says_why(template, reason):
    with pytest.raises(ValueError, match=reason):
        ours(template).encode_chat([{"role": "user", "content": "a"}])


def test_a_tokenizer_that_was_saved_with_truncation_cuts_nothing():
    backend = Backend.from_str(THEIRS.backend_tokenizer.to_str())
    backend.enable_truncation(4)
    backend.enable_padding(length=50)
    assert Tokenizer(backend.to_str(), Decoder()).encode("a long prompt") == THEIRS.encode("a long prompt")
