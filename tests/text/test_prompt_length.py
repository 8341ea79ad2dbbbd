import pytest

from offload.errors import UsageError
from offload.tokenizer.tokenizer import CHUNK_CHARS, check_length, precheck_length


def test_the_error_gives_both_numbers_and_the_remedy():
    check_length(8, 8)
    with pytest.raises(UsageError, match=r"9 tokens.* 8\. Shorten.*--context.*--ram"):
        check_length(9, 8)


@pytest.mark.parametrize("repeats", [3, 5000])
def test_the_limit_is_exact(mistral, repeats):
    text = "unbelievable </s>" * repeats
    ids = mistral.encode(text, max_tokens=10**6)
    assert mistral.encode(text, max_tokens=len(ids)) == ids
    with pytest.raises(UsageError, match=f"has {len(ids)} tokens.* {len(ids) - 1}"):
        mistral.encode(text, max_tokens=len(ids) - 1)


def test_a_huge_prompt_is_judged_by_its_start():
    seen = []

    def encode(chunk):
        seen.append(len(chunk))
        return chunk.split()

    with pytest.raises(UsageError, match=r"about 100\d{5} tokens.* 4096"):
        precheck_length(["word " * 10**7], encode, 4096)
    assert seen == [CHUNK_CHARS]


def test_a_huge_prompt_of_few_tokens_is_not_tokenized_whole():
    with pytest.raises(UsageError, match=r"50000000 characters.* 4096 tokens"):
        precheck_length([" " * 50_000_000], lambda chunk: [0], 4096)


def test_chats_over_the_context(smollm):
    with pytest.raises(UsageError, match=r"has 31 tokens.* 30"):
        smollm.encode_chat([{"role": "user", "content": "Hi"}], max_tokens=30)
    with pytest.raises(UsageError, match=r"about \d{7} tokens.* 4096"):
        smollm.encode_chat([{"role": "user", "content": "word " * 2 * 10**6}], max_tokens=4096)


@pytest.mark.parametrize(
    ("prompt", "message"), [("a\ud800", "U\\+D800"), (b"a", "bytes"), (None, "NoneType")]
)
def test_prompts_that_are_not_text(smollm, prompt, message):
    with pytest.raises(UsageError, match=message):
        smollm.encode(prompt, max_tokens=9)
