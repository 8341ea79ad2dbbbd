import json
import socket

import jsonschema
import numpy as np
import pytest

from offload.engine.sampling.grammar import GrammarCompiler
from offload.errors import OffloadError, UsageError
from offload.parsers.dialect import Constraint, Dialect
from tests import sampling
from tests.replies import END, FAMILIES, SKETCHES, encode, read, rendered_reply, tokenizer, tool
from tests.text.conftest import (  # noqa: F401
    mistral,
    mistral_data,
    mistral_folder,
    mistral_gguf,
    mistral_pieces,
    smollm,
    smollm_folder,
    templates,
)

STRING, COUNT = {"type": "string"}, {"type": "integer", "minimum": 0, "maximum": 99}
NODE = {"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}, "n": COUNT}, "required": ["n"]}
SEARCH = tool(
    "search",
    ["text", "count"],
    text=STRING,
    count=COUNT,
    code={"type": "string", "minLength": 2, "maxLength": 4},
    unit={"enum": ["c", "cm", "1", 2]},
    day={"type": "string", "pattern": "^[0-9]{2}$"},
    flag={"type": ["boolean", "null"]},
    note={"anyOf": [STRING, {"type": "null"}]},
    tags={"type": "array", "items": STRING},
    pair={"type": "array", "items": COUNT, "minItems": 2, "maxItems": 2},
    node={"$ref": "#/$defs/node"},
)
SEARCH["function"]["parameters"]["$defs"] = {"node": NODE | {"additionalProperties": False}}
SCHEMA = SEARCH["function"]["parameters"] | {"additionalProperties": False}
TOOLS = [SEARCH, tool("search_all"), tool("other")]
FORCED = Constraint(callable_tools=("search", "search_all"))
CLOSERS = {bytes([byte]) for byte in b'"]{}<>\n,'} | {b"</parameter>"}
VALIDATOR = jsonschema.Draft202012Validator(SCHEMA)
OPENED = {
    "qwen3_5_think": "<|im_start|>assistant\n<think>\n",
    "deepseekv3": "<｜Assistant｜><think>\n",
    "glm4_7": "<|assistant|><think>",
}


def compile_grammar(tokens, constraint, prompt_ids=(), tools=TOOLS, dialect=Dialect.detect):
    lark = dialect(tokens).grammar(constraint, prompt_ids, tools)
    return GrammarCompiler(tokens, tokens.end_ids).compile(lark)


def random_replies(tokens, grammar, count):
    """Yield random replies that the grammar allows, biased towards tokens that close something."""
    spellings = list(map(tokens.token_to_piece, range(tokens.vocab_size)))
    weights = np.array([tokens.vocab_size / 8 if s in CLOSERS else 1 for s in spellings])
    weights[[*tokens.end_ids, *Dialect.detect(tokens).marker_ids.values()]] = tokens.vocab_size / 8
    rng = np.random.default_rng(0)
    for _ in range(sampling.examples(count)):
        ids = []
        while not ids or ids[-1] not in tokens.end_ids:
            assert len(ids) < 5000
            allowed = grammar.allowed(ids)
            assert allowed.shape == (tokens.vocab_size,)
            sums = np.cumsum(weights * allowed)
            ids.append(int(np.searchsorted(sums, rng.random() * sums[-1], side="right")))
        yield ids[:-1]


def accepts(name, grammar, text):
    ids = encode(name, text + END)
    return all(grammar.allowed(ids[:n])[ids[n]] for n in range(len(ids)))


def check_calls(calls):
    assert calls
    for name, arguments in calls:
        assert name == "search" or (name, arguments) == ("search_all", {})
        if name == "search":
            VALIDATOR.validate(arguments)


@pytest.mark.parametrize("name", FAMILIES)
def test_forced_calls_parse_back(name):
    tokens, prompt_ids = tokenizer(name), encode(name, OPENED.get(name, ""))
    for ids in random_replies(tokens, compile_grammar(tokens, FORCED, prompt_ids), 10):
        _, content, calls = read(tokens, prompt_ids, ids, TOOLS)
        assert not content
        check_calls(calls)


@pytest.mark.parametrize("name", FAMILIES)
def test_content_or_one_call(name):
    tokens, prompt_ids = tokenizer(name), encode(name, OPENED.get(name, ""))
    grammar = compile_grammar(tokens, Constraint(SCHEMA, ("search",), parallel_calls=False), prompt_ids)
    kinds = set()
    for ids in random_replies(tokens, grammar, 12):
        _, content, calls = read(tokens, prompt_ids, ids, TOOLS)
        assert len(calls) == (not content)
        VALIDATOR.validate(json.loads(content) if content else calls[0][1])
        kinds.add(len(calls))
    assert kinds == {0, 1}


@pytest.mark.parametrize("name", [name for name in FAMILIES if name not in ("smollm2", "gptoss", *SKETCHES)])
def test_allows_what_the_real_template_writes(name):
    arguments = {"count": 3, "tags": ["a", "b"], "text": 'say "hi"\n'}
    tools = [tool("search", count=COUNT, tags=SCHEMA["properties"]["tags"], text=STRING), tool("search_all")]
    calls = [("search", arguments), ("search_all", {})][: 1 if name == "llama3_1" else 2]
    prompt, reply = rendered_reply(name, tools, "hmm", "", calls)
    assert accepts(name, compile_grammar(tokenizer(name), FORCED, encode(name, prompt), tools), reply)


@pytest.mark.parametrize("kind", ["smollm", "mistral", "mistral_gguf"])
def test_real_vocabularies(kind, request):
    tokens = request.getfixturevalue(kind)
    prompt_ids, grammars = tokens.encode("Hi", max_tokens=9), GrammarCompiler(tokens, tokens.end_ids)
    grammar = grammars.compile(Dialect.raw(tokens).grammar(Constraint(SCHEMA), prompt_ids, ()))
    for ids in random_replies(tokens, grammar, 1):
        VALIDATOR.validate(json.loads(read(tokens, prompt_ids, ids, ())[1]))
    grammar = grammars.compile(Dialect.detect(tokens).grammar(FORCED, prompt_ids, TOOLS))
    for ids in random_replies(tokens, grammar, 1):
        check_calls(read(tokens, prompt_ids, ids, TOOLS)[2])


def test_reasoning_is_optional_unless_the_prompt_decided():
    def allowed(prompt):
        grammar = compile_grammar(tokenizer("qwen3"), Constraint({"type": "object"}), encode("qwen3", prompt))
        return [accepts("qwen3", grammar, reply) for reply in ("{}", "<think>a</think>\n\n{}", "a</think>{}")]

    assert allowed("assistant\n") == [True, True, False]
    assert allowed("assistant\n<think>\n") == [False, False, True]
    assert allowed("assistant\n<think>\n\n</think>\n\n") == [True, False, False]


def test_a_marker_is_its_token_or_else_its_text():
    spelled = [i for character in "<think>a</think>{}" for i in encode("qwen3", character)]
    for marker_tokens in True, False:
        grammar = compile_grammar(tokenizer("qwen3", marker_tokens=marker_tokens), Constraint({}))
        assert all(grammar.allowed(spelled[:n])[i] for n, i in enumerate(spelled)) != marker_tokens


def test_whitespace_is_bounded():
    grammar = compile_grammar(tokenizer("smollm2"), Constraint({"type": "object"}))
    assert accepts("smollm2", grammar, '{\n  "a": [1, 2]\n}')
    for reply in "\n\n\n{}", "{\n\n}", "{  }", '{"a":\n' + " " * 21 + "1}", "{} ":
        assert not accepts("smollm2", grammar, reply)


def test_every_end_id_is_allowed_exactly_when_complete():
    tokens = tokenizer("qwen3")
    ends = [256, tokens.token_id("<|im_end|>")]
    lark = Dialect.raw(tokens).grammar(Constraint({"type": "integer"}), [], ())
    grammar = GrammarCompiler(tokens, [*ends, 10**6]).compile(lark)
    for reply, complete in (
        ("", False),
        ("-", False),
        ("-1", True),
        ("-", False),
        ("12", True),
        ("1" + END, True),
    ):
        assert list(grammar.allowed(encode("qwen3", reply))[ends]) == [complete] * 2


def test_rolls_back_from_a_finished_reply():
    grammar, fresh = (compile_grammar(tokenizer("qwen3"), Constraint({"type": "object"})) for _ in range(2))
    assert (
        set(np.flatnonzero(grammar.allowed(encode("qwen3", "<think></think>{}"))))
        == tokenizer("qwen3").end_ids
    )
    ids = encode("qwen3", '<think>a</think>{"')
    assert np.array_equal(grammar.allowed(ids), fresh.allowed(ids))


def test_a_token_outside_the_grammar_is_an_error():
    with pytest.raises(OffloadError, match="grammar failed"):
        compile_grammar(tokenizer("smollm2"), Constraint({"type": "object"})).allowed(encode("smollm2", "x"))


def nest(depth):
    schema = STRING
    for _ in range(depth):
        schema = {"type": "array", "items": schema}
    return schema


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "gemma4_v10"])
@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        ({"type": "text"}, "text"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "string", "pattern": "(?=a)"}, "regex"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "Unsatisfiable"),
        ({"type": "string", "maxLength": "1}/"}, "maxLength"),
        ({"$ref": "#/$defs/missing"}, "missing"),
        ({"const": float("nan")}, "JSON"),
        ({"enum": list(range(100_000))}, "characters"),
        (nest(5000), "recursion"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unusable_schema_is_refused_with_the_reason(name, schema, reason):
    with pytest.raises(UsageError, match=reason):
        compile_grammar(
            tokenizer(name), Constraint(callable_tools=("f",)), tools=[tool("f", ["x"], x=schema)]
        )


@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#/$defs/0", "$defs": {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(6000)}},
        {"anyOf": [{"items": {}}] * 600},
        {"required": list(map(str, range(20_000)))},
        {"patternProperties": {f"^{n}$": True for n in range(900)}},
        {"allOf": [{"anyOf": [{"properties": {f"{m}.{n}": STRING}} for n in range(8)]} for m in range(12)]},
    ],
)
def test_a_schema_that_would_crash_or_hang_is_refused(schema):
    with pytest.raises(UsageError, match="too large"):
        compile_grammar(tokenizer("qwen3"), Constraint(schema))


def test_a_remote_reference_is_not_fetched():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        with pytest.raises(UsageError, match="schema cannot be used"):
            url = f"http://127.0.0.1:{server.getsockname()[1]}/schema.json"
            compile_grammar(tokenizer("qwen3"), Constraint({"$ref": url}))
        with pytest.raises(BlockingIOError):
            server.accept()


def test_an_unknown_tool_is_refused():
    with pytest.raises(UsageError, match="no tool named 'nothing'"):
        compile_grammar(tokenizer("qwen3"), Constraint(callable_tools=("nothing",)))
