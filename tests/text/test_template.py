import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import pytest

from offload.chat import sandbox
from offload.chat.sandbox import TemplateLimitError
from offload.chat.template import render_template
from offload.errors import ModelError, UsageError
from tests.text.chats import CHAT, reference

BIG = "{% set big = 'a' * 100000 %}"
HIDDEN = "{% set ns = namespace(x='A' * 100000) %}"
LOOP = "{% set ns = namespace(x=[]) %}{% for _ in range(99999) %}"


def repeat(start, step):
    loop = f"{{% for _ in range(99) %}}{{% set ns.x = {step} %}}{{% endfor %}}"
    return f"{{% set ns = namespace(x={start}) %}}{loop}{{{{ ns.x }}}}"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("  {% if true %}\na\n  {% endif %}\n", "a\n"),
        (
            "{% for i in range(9) %}{% if i is even %}{% continue %}{% endif %}{{ i }}"
            "{% break %}{% endfor %}",
            "1",
        ),
        ("{% generation %}a{% endgeneration %}", "a"),
        ("{{ {'b': '<é>', 'a': none} | tojson }}", '{"b": "<é>", "a": null}'),
        ("{{ [1] | tojson(indent=1) }}", "[\n 1\n]"),
        ("{{ '{}{:>3}'.format('a', 1) ~ '%s%%' % 2 ~ '-'.join(['x', 'y'] | map('upper')) }}", "a  12%X-Y"),
        ("{% for a, b in {'k': 2 ** 3}.items() %}{{ a * 2 }}{{ b }}{{ loop.last }}{% endfor %}", "kk8True"),
        (BIG + repeat("big", "ns.x + 'b'"), "a" * 100000 + "b" * 99),
    ],
    ids=range(8),
)
def test_the_jinja_of_transformers(source, expected):
    assert render_template(source, {}) == expected


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("{% if not ns.done %}{{ i }}{% set ns.done = i == 2 %}{% endif %}", "012"),
        ("{% if ns.done %}{% elif i < 2 %}{{ i }}{% else %}{% set ns.done = true %}{% endif %}", "01"),
        ("{% if not ns.done %}{% set ns.done = true %}{% else %}{{ i }}{% endif %}", "1234"),
        ("{% if loop.last %}{{ i }}{% endif %}", "4"),
    ],
)
def test_a_loop_is_left_early_only_when_it_would_do_nothing(body, expected):
    loop = f"{{% for i in range(5) %}}{body}{{% endfor %}}"
    assert render_template("{% set ns = namespace(done=false) %}" + loop, {}) == expected


@pytest.mark.parametrize(
    "expression",
    [
        "messages | groupby('role') | map('first') | batch(3, '-') | list",
        "messages | map(attribute='content') | map('length') | sum / 7 | round(2)",
        "messages | slice(2) | list | pprint",
        "messages[0].content | striptags | center(9) | urlencode",
        "(messages[2].content * 9) | wordwrap(8) | truncate(30)",
        "messages[0].role.zfill(6).ljust(9, '.').swapcase().translate({85: 'you'})",
        "messages[0].content.encode().hex()",
        "'%(role)s' % messages[0] ~ '{role}'.format_map(messages[1])",
    ],
)
def test_standard_filters_and_methods_equal_transformers(expression):
    source = f"{{{{ {expression} }}}}"
    assert render_template(source, {"messages": CHAT}) == reference(source, CHAT)


def test_strftime_now():
    assert int(render_template("{{ strftime_now('%Y') }}", {})) - datetime.now().year in (0, -1)


def test_raise_exception_is_the_callers_error():
    with pytest.raises(UsageError, match="Roles must alternate"):
        render_template("{{ raise_exception('Roles must alternate.') }}", {})


@pytest.mark.parametrize(
    "source",
    [
        "{% if %}",
        "{{ 1 / 0 }}",
        "{{ missing.field }}",
        "{{ ''.__class__.__mro__ }}",
        "{{ raise_exception.__globals__.keys() }}",
        "{{ '{0.__class__.__name__}'.format(1) }}",
        "{% include 'other.jinja' %}",
        "{{ messages.append(1) }}",
        "{{ '%999999999d' is odd }}",
        "{{ lipsum(10**9) }}",
    ],
)
def test_broken_or_forbidden(source):
    with pytest.raises(ModelError, match="chat template failed"):
        render_template(source, {"messages": []})


@pytest.mark.parametrize(
    "source",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        BIG + "{% for a in big %}{% for b in big if false %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
        "{{ range(99999) | select('in', [-1] * 8000) | list }}",
    ],
)
def test_time_is_bounded_in_any_thread(source, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_RENDER_SECONDS", 0.05)
    with ThreadPoolExecutor(1) as pool, pytest.raises(TemplateLimitError, match="ran for over"):
        pool.submit(render_template, source, {}).result()


OVERSIZED = {
    "repetition": "{{ 'a' * 10**10 }}",
    "list repetition": "{{ 10**9 * [''] }}",
    "power": "{{ 9**(9**9) }}",
    "constant": "{% autoescape 9**(9**9) %}{% endautoescape %}",
    "squaring": repeat(3, "ns.x * ns.x"),
    "adding": repeat("'a'", "ns.x + ns.x"),
    "concatenating": repeat("'a'", "ns.x ~ ns.x"),
    "long concatenation": BIG + "{{ " + " ~ ".join(["big"] * 500) + " }}",
    "adding lists": repeat("[1]", "ns.x + ns.x"),
    "shared lists": repeat("[]", "[ns.x, ns.x]"),
    "shared dicts": repeat("[]", "dict(a=ns.x, b=ns.x)"),
    "shared arguments": "{% macro f() %}{{ f(varargs, varargs) }}{% endmacro %}{{ f() }}",
    "escaping": repeat("'\"'", "ns.x | tojson"),
    "recursion": "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
    "many live values": BIG + "{% macro f(x) %}{{ f(x[1:]) }}{% endmacro %}{{ f(big + big) }}",
    "chained namespaces": LOOP + "{% set ns.x = namespace(previous=ns.x) %}{% endfor %}",
    "chained filters": LOOP + "{% set ns.x = ns.x | select %}{% endfor %}",
    "output": BIG + "{% for _ in big %}{{ big }}{% endfor %}",
    "hidden output": BIG + "{% set x %}{% for _ in big %}{{ big }}{% endfor %}{% endset %}",
    "replace method": BIG + "{{ big.replace('a', big) }}",
    "replace filter": BIG + "{{ big | replace('', new=big) }}",
    "join method": BIG + "{{ big.join(big) }}",
    "join filter": BIG + "{{ range(9999) | map('string') | join(big) }}",
    "map": "{{ range(99999) | map('string') | map('indent', 200, true) | list }}",
    "indent": "{{ 'a\nb' | indent(10**9) }}",
    "json indent": "{{ [1] | tojson(indent=10**9) }}",
    "percent width": "{{ '%999999999d' % 1 }}",
    "percent star": "{{ '%*d' | format(10**9, 1) }}",
    "format width": "{{ '{:>{}}'.format(1, 10**9) }}",
    "format fields": BIG + "{{ ('{0}' * 9999).format(big) }}",
    "percent key": "{{ '%(a)999999999d' % {'a': 1} }}",
    "padding method": "{{ 'a'.ljust(10**9) }}",
    "padding filter": "{{ 'a' | center(10**9) }}",
    "mapped padding": "{{ ['a'] | map('center', 10**9) | list }}",
    "method as an attribute": "{{ ('a' | attr('zfill'))(10**9) }}",
    "bytes": "{{ 'a'.encode() * 10**10 }}",
    "bytes method": BIG + "{{ big.encode().replace('a'.encode(), big.encode()) }}",
    "bytes percent": "{{ '%999999999d'.encode() % 1 }}",
    "to_bytes": "{{ (1).to_bytes(length=10**9) }}",
    "expandtabs": "{{ ('\t' * 9999).expandtabs(99999) }}",
    "translate": BIG + "{{ big.translate({97: big}) }}",
    "batch": "{{ [1] | batch(10**9, 0) | list }}",
    "slice": "{{ [1] | slice(10**9) | list }}",
    "round": "{{ 1 | round(-10**9) }}",
    "wordwrap": BIG + "{{ big | wordwrap(1, wrapstring=big) }}",
    "urlize": BIG + "{{ ('www.a.org ' * 9999) | urlize(target=big) }}",
    "pprint": BIG + "{{ {big: [1] * 3000} | pprint }}",
    "shared views": repeat("[]", "{1: ns.x, 2: ns.x}.items().mapping"),
    "strip": BIG + "{{ big.strip(big) }}",
    "joined attributes": HIDDEN + "{{ ([ns] * 500) | join(attribute='x') }}",
    "nested attributes": HIDDEN + "{{ ([[ns]] * 500) | join('', '0.x') }}",
    "summed attributes": "{{ ([namespace(x=[0] * 8000)] * 500) | sum('x', []) }}",
    "sorting keys": HIDDEN + "{{ ([ns] * 500) | sort(attribute='x') | length }}",
    "grouping keys": HIDDEN + "{{ ([ns] * 500) | groupby('x') | length }}",
    "changing keys": HIDDEN
    + "{% for _ in ([ns] * 500) | unique(attribute='x') %}{% set ns.x = ns.x ~ 'A' %}{% endfor %}",
    "formatted attributes": HIDDEN + "{{ ('{0.x}' * 500).format(ns) }}",
    "cycler": BIG + "{{ ([cycler(big)] * 500) | join(attribute='current') }}",
    "loop": BIG + "{% for _ in [1, big] %}{{ ([loop] * 500) | join(attribute='nextitem') }}{% endfor %}",
    "printed methods": BIG + "{{ ([(big | safe).upper] * 500) | join }}",
    "printed macros": "{% macro NAME() %}{% endmacro %}{{ ([NAME] * 999) | join }}".replace(
        "NAME", "f" * 40000
    ),
    "copied arguments": "{% set items = [0] * 7000 %}"
    + LOOP
    + "{% set ns.x = cycler(ns.x, *items) %}{% endfor %}",
    "source": "a" * 200000,
}


@pytest.mark.parametrize("name", OVERSIZED)
def test_size_is_bounded(name):
    tracemalloc.start()
    try:
        with pytest.raises(TemplateLimitError):
            render_template(OVERSIZED[name], {})
        assert tracemalloc.get_traced_memory()[1] < 16 * 2**20
    finally:
        tracemalloc.stop()


def test_a_template_may_read_its_namespace_often():
    loop = "{% for _ in range(99) %}{{ ns.x | length }}{{ ns['x'][0] }}{% endfor %}"
    assert render_template(HIDDEN + loop, {}) == "100000A" * 99
    assert render_template(HIDDEN + "{{ [ns, ns] | join(attribute='x') | length }}", {}) == "200000"


def test_limits_grow_with_the_input():
    assert render_template("{{ text + text }}", {"text": "a" * 10**6}) == "a" * 2 * 10**6
