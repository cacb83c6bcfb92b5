import pytest

from phaseline.bridge.limits import Limits
from phaseline.orchestrator.core.expressions import (
    ExpressionError,
    check_expression,
    evaluate,
    holds,
    render,
    render_text,
)

SCOPE = {"tx": {"amount": 1150.0, "to": "李"}, "later": None, "rows": [1, 2], "vars": {"code-review": {"passed": True}}}


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("tx.amount >= 1000", True),
        ("later == null", True),
        ('vars["code-review"].passed', True),
        ("rows.map(row, row * 2)", [2, 4]),
        ("type(rows) == list", True),
        ('timestamp("2030-01-01T01:00:00+02:00")', "2029-12-31T23:00:00Z"),
        ('[duration("90m"), duration("1.5s"), duration("0s")]', ["5400s", "1.5s", "0s"]),
        ('b"ab"', "YWI="),
        ("{2: 'a', true: 'b'}", {"2": "a", "true": "b"}),
    ],
)
def test_results_are_plain_json(source, expected):
    assert evaluate(source, SCOPE) == expected


def test_keys_are_sorted_at_every_level():
    letters = dict.fromkeys("hgfedcba", 0)
    assert list(evaluate("[{'x': letters}]", {"letters": letters})[0]["x"]) == list("abcdefgh")


def test_only_the_names_in_use_are_looked_up():
    asked = []

    class Scope(dict):
        def __missing__(self, name):
            asked.append(name)
            return SCOPE[name]

    assert evaluate("tx.to + 'vars'", Scope()) == "李vars"
    assert asked == ["tx"]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("tx.amuont", "no key 'amuont'"),
        ("missing", 'no variable "missing"'),
        ("later.passed", "later is null"),
        ("tx.amount + 1", "convert"),
        ("1 / 0", "division by zero"),
        ("1.0 / 0.0", "JSON cannot hold"),
        ("optional.none()", "JSON cannot hold"),
        ("rows[5]", "out of bounds"),
        ("{1: 'a', '1': 'b'}", "two keys"),
        ("rows", r"must give true or false, but gave \[1, 2\]"),
        ("later", "but gave null"),
        ("1 +", "ends too early"),
    ],
)
def test_an_error_names_the_expression_and_never_counts_as_false(source, cause):
    with pytest.raises(ExpressionError, match=f"(?i){cause}") as raised:
        holds(source, SCOPE)
    assert source in str(raised.value)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{{ rows }}", [1, 2]),
        ("{{later}}", None),
        ("plain }} text", "plain }} text"),
        ("", ""),
        ("To {{ tx.to }}: {{ rows }} {{ later }} {{ [tx.to] }}", 'To 李: [1, 2] null ["李"]'),
        ("{{ 1 }}{{ 2 }}", "12"),
        ("{{ {'a': {'b': 1}} }}", {"a": {"b": 1}}),
        ("{{{'a': 1}}}", {"a": 1}),
        ("it's {{ '{{' }} x {{ \"}}\" }}", "it's {{ x }}"),
        (r"{{ r'\' }}!", "\\!"),
    ],
)
def test_templates(template, expected):
    assert render(template, SCOPE) == expected


def test_render_text_always_gives_text():
    assert render_text("{{ rows }}", SCOPE) == "[1, 2]"


def test_a_value_is_never_read_as_a_template():
    assert render("Say {{ text }}", {"text": "{{ secret }}", "secret": 1}) == "Say {{ secret }}"


def test_an_unclosed_template_is_an_error():
    with pytest.raises(ExpressionError, match="not closed"):
        render("Send {{ tx.amount } now", SCOPE)


VARIABLES = {"code-review", "code", "设计", "1", "a-b-c", "समीक्षा"}


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("!code-review.passed", 'write vars["code-review"].passed'),
        ("vars.code-review.passed", 'write vars["code-review"].passed'),
        ("a-b-c-1 > 0", 'write vars["a-b-c"]'),
        ("设计.ok", 'write vars["设计"].ok'),
        ("समीक्षा.ok", 'write vars["समीक्षा"].ok'),
        ("tx.金额 > 1", 'value["field"]'),
        ("a b", "unexpected 'b' at column 3"),
        ("a = 1", "unexpected '= ' at column 3"),
        ("a == “x”", "curly quotes"),
        ("{{ a }}", "bare expression"),
        (" ", "empty"),
        ("1+" * 100_000 + "1", "max_expression_chars = 2,000"),
        ("(" * 900 + "1" + ")" * 900, "is not valid"),
        ("l.map(a, l.all(b, l.exists(c, size(l.filter(d, true)) > 0)))", "more than 3 deep"),
    ],
    ids=lambda value: value[:30],
)
def test_refused_at_submit(source, cause):
    with pytest.raises(ExpressionError) as raised:
        check_expression(source, VARIABLES, Limits())
    assert cause in str(raised.value)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("code - review", 2),
        ("code-1", 4),
        ("'code-review.passed' // code-review", "code-review.passed"),
        ("[1].map(a, a).map(a, a).map(a, a).map(a, [a].map(b, [b].map(c, c)))", [[[1]]]),
    ],
)
def test_lookalikes_pass(source, expected):
    check_expression(source, VARIABLES, Limits())
    assert evaluate(source, {"code": 5, "review": 3}) == expected
