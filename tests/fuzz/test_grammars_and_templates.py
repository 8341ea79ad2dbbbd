"""GBNF grammars, and the chats and tools that the templates for ollama's files are given."""

import functools
import itertools
import json

import pytest

from offload.chat.messages import normalize_messages, normalize_tools
from offload.chat.ollama import ollama_template
from offload.chat.render import render_chat
from offload.chat.sandbox import TemplateLimitError
from offload.engine.sampling.grammar import GrammarCompiler
from offload.errors import ModelError
from offload.parsers.dialect import Constraint, Dialect
from offload.parsers.gbnf import Gbnf
from tests.fuzz.harness import fuzz
from tests.fuzz.mutations import damaged, mutated
from tests.replies import END, encode, tokenizer
from tests.text.test_own_templates import ANSWERED, CALLING, TOOLS

MAX_LENGTH = 4
TEXTS = ["".join(each) for n in range(MAX_LENGTH + 1) for each in itertools.product("ab", repeat=n)]
TERMINALS = {'"a"': {"a"}, '"ab"': {"ab"}, '""': {""}, "[ab]": {"a", "b"}, "[^a]": {"b"}, r'"\x62"': {"b"}}
REPEATS = {"": (1, 1), "?": (0, 1), "*": (0, 4), "+": (1, 4), "{2}": (2, 2), "{0,2}": (0, 2), "{2,}": (2, 4)}
NAMES = ["root", "other"]
ODD_TOKENS = [
    "{,}",
    "{}",
    "{3,1}",
    "{99999999999}",
    "{1,2,3}",
    "[]",
    "[^]",
    "[z-a]",
    r"[\ud800]",
    r'"\ud800"',
]
ODD_TOKENS += ["(", ")", "|", "::=", "#", "\\", r'"\U00110000"', "{0,1000}" * 3, "{٣}", "root ::= root", "."]


@functools.cache
def compiler():
    return GrammarCompiler(tokenizer("smollm2"), tokenizer("smollm2").end_ids)


def compiled(text):
    return compiler().compile(Dialect.detect(tokenizer("smollm2")).grammar(Constraint(Gbnf(text)), (), ()))


def random_group(rng, depth=2):
    """Return alternatives, each of which is a list of items with their repeats."""

    def item():
        if depth and rng.random() < 0.25:
            return random_group(rng, depth - 1)
        return rng.choice([*TERMINALS, *NAMES])

    def repeat():
        return rng.choice(list(REPEATS)) if rng.random() < 0.4 else ""

    return [[(item(), repeat()) for _ in range(rng.randrange(4))] for _ in range(rng.randint(1, 3))]


def written(item):
    if isinstance(item, str):
        return item
    return f"({' | '.join(' '.join(written(each) + repeat for each, repeat in items) for items in item)})"


def source_of(rules):
    return "\n".join(f"{name} ::= {written(group)[1:-1]}" for name, group in rules.items())


def language(rules):
    """Return the short texts that the rules derive, by brute force."""
    known = TERMINALS | {name: set() for name in rules}

    def joined(parts):
        def join(lefts, rights):
            return {left + right for left in lefts for right in rights if len(left + right) <= MAX_LENGTH}

        return functools.reduce(join, parts, {""})

    def texts(item, repeat=""):
        once = known[item] if isinstance(item, str) else set()
        for items in () if isinstance(item, str) else item:
            once |= joined(itertools.starmap(texts, items))
        least, most = REPEATS[repeat]
        return set().union(*(joined([once] * count) for count in range(least, most + 1)))

    while (found := known | {name: texts(group) for name, group in rules.items()}) != known:
        known = found
    return known["root"]


def test_a_grammar_allows_just_what_its_rules_derive():
    def attempt(rng):
        rules = {name: random_group(rng) for name in NAMES}
        expected = language(rules)
        grammar = compiled(source_of(rules))
        for text in TEXTS:
            ids = encode("smollm2", text + END)
            is_allowed = all(grammar.allowed(ids[:n])[ids[n]] for n in range(len(ids)))
            assert is_allowed == (text in expected), (source_of(rules), text)

    fuzz(attempt, 30)


def test_a_damaged_grammar_is_compiled_or_refused():
    def attempt(rng):
        words = source_of({name: random_group(rng) for name in NAMES}).split(" ")
        words.insert(rng.randrange(2, len(words) + 1), rng.choice(ODD_TOKENS) * rng.choice([1, 1, 1, 3000]))
        data = " ".join(words).encode()
        compiled((damaged(rng, data) if rng.random() < 0.3 else data).decode(errors="surrogateescape"))

    fuzz(attempt, 100)


@pytest.mark.parametrize("chat_format", ["gpt-oss", "glm", "gemma3", "gemma4"])
def test_ollamas_formats_render_any_valid_chat(chat_format):
    def attempt(rng):
        chat = rng.choice([CALLING, ANSWERED])
        tools = json.loads(json.dumps(TOOLS))
        if rng.random() < 0.5:
            chat = mutated(rng, chat, ["content", "reasoning_content", "name"])
        else:
            function = tools[0]["function"]
            keys = ["type", "items", "enum", "anyOf", "default", "required", "properties", "description"]
            function["parameters"] = mutated(rng, function["parameters"], keys)
        request = normalize_messages(chat), normalize_tools(tools), {"bos_token": "", "eos_token": ""}
        try:
            render_chat(ollama_template(chat_format), *request, {})
        except TemplateLimitError:  # The sandbox takes no number of hundreds of digits.
            raise
        except ModelError as error:
            pytest.fail(f"The model is blamed for a request: {error}")

    fuzz(attempt, 20)
