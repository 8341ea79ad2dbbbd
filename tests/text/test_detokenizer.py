import pytest


@pytest.fixture(params=["smollm", "mistral", "mistral_gguf"])
def tokenizer(request):
    return request.getfixturevalue(request.param)


def encode(tokenizer, text):
    return tokenizer.encode(text, max_tokens=999)


def test_split_characters_stream_whole(tokenizer):
    detokenizer = tokenizer.detokenizer([])
    steps = [(detokenizer.push(i), detokenizer.holding) for i in encode(tokenizer, "a🦊龘b")]
    assert [text for text, _ in steps if text] == ["a", "🦊", "龘", "b"]
    assert ("", True) in steps
    assert not detokenizer.holding
    assert detokenizer.flush() == ""


def test_a_real_replacement_mark_comes_at_once(tokenizer):
    detokenizer = tokenizer.detokenizer([])
    assert "".join(map(detokenizer.push, encode(tokenizer, "a\ufffd\ufffd"))) == "a\ufffd\ufffd"
    assert not detokenizer.holding


def test_the_reply_continues_the_prompt_at_any_cut(tokenizer, decode):
    for text in "red green  blue", "a🦊龘 b":
        ids = encode(tokenizer, text)
        for cut in range(len(ids) + 1):
            prompt = "".join(map(tokenizer.detokenizer([]).push, ids[:cut]))
            assert prompt + decode(tokenizer, ids[cut:], ids[:cut]) == text


def test_an_unfinished_character_is_marked_once(tokenizer, decode):
    unfinished = encode(tokenizer, "a🦊")[:-1]
    assert decode(tokenizer, unfinished) == "a\ufffd"
    assert decode(tokenizer, unfinished + encode(tokenizer, "a!")[-1:]) == "a\ufffd!"


def test_control_tokens_and_unknown_ids_are_silent(tokenizer, decode):
    assert decode(tokenizer, [*tokenizer.end_ids, tokenizer.vocab_size, 2**40, -1]) == ""


def test_control_tokens_are_spelled_only_on_request(smollm):
    text = "<|im_start|>a🦊<|im_end|>"
    ids = smollm.encode(text, max_tokens=99)
    assert smollm.decode(ids) == text
    assert "".join(map(smollm.detokenizer([], shown=["<|im_end|>"]).push, ids)) == "a🦊<|im_end|>"
    assert (smollm.token_to_piece(2), smollm.token_bytes(2)) == (b"<|im_end|>", b"")
    assert (smollm.token_id("<|im_end|>"), smollm.token_id("a")) == (2, None)


def test_text_without_bos(mistral, mistral_pieces):
    assert mistral.encode("Hi</s>", max_tokens=9, add_bos=False) == [*mistral_pieces.encode("Hi"), 2]
    assert mistral.encode_text("Hi</s>") == mistral_pieces.encode("Hi</s>")
