"""The Jinja subset against jinja2: what it renders is equal, and what it cannot render is an error."""

import random
import sys
import unicodedata

import pytest

from rendering import Outcome, ours, reference

pytestmark = pytest.mark.sweep

VARIABLES = {
    "word": "Héllo Wörld",
    "padded": "\u3000\x1c a\tb \u200b\xa0\n",
    "lines": "one\n\ntwo\r\nthree\u2028four\n",
    "quotes": 'it\'s "x" <&> \\ \x00\x7f\x85\xad😀\U000e0001',
    "numbers": [3, 1, 2, 1],
    "floats": [1.0, -0.0, 0.1, 1e16, 1e15, 1e-5, 5e-324, 1.7976931348623157e308, 2.5],
    "big": [2**63 - 1, -(2**63), 2**63, -(10**30)],
    "nothing": None,
    "table": {"b": 1, "A": [True, None, {}], "items": "shadowed", "c": {"d": []}},
    "people": [
        {"name": "bo", "age": 31, "pet": {"kind": "cat"}},
        {"name": "Al", "age": 25, "pet": {"kind": "dog"}, "admin": True},
        {"name": "Cy", "age": 31, "pet": {"kind": "Cat"}},
    ],
}

EXPRESSIONS = r"""
1, 1.5, 1e3, 2.5E-7, true, False, none, None, missing, (), (1,), [], {}, [1, 2,], {'a': {'b': 1}}
'a' "b" 'c', '\n\t\\\'\"\a\x41\101\0\u00e9\U0001F600\q', "}} %} #}"
quotes, padded, floats, big, table, people, [word|safe]
1 + 2 * 3 - 4, 7 / 2, 6 / 3, 7 // 2, -7 // 2, 7 // -2, -7 % 3, 7 % -3, - -1, -2.0, true + 1, 0.1 + 0.2, 2 * 1.5
'a' + 'b', [1] + [2], (1,) + (2,), 'ab' * 2, 2 * [0], 'a' * -1, 1 ~ 2 * 3, missing ~ none ~ 1.0 ~ [1]
1 < 2 < 3, 3 > 2 > 2, 1 == 1.0, true == 1, 'a' < 'B', 'é' > 'z', [1, 2] < [1, 3], [1] <= [1, 0], [1] == (1,)
table == table, {'a': 1, 'b': 2} == {'b': 2, 'a': 1}, missing == other
missing != none, big[2] == '', big[0] == 9223372036854775807.0
'll' in word, '' in word, 4 not in numbers, 'b' in table, 1 in table, 1 in missing, 'b' in ('a', 'b'), not 1 in []
0 or '' or 'x', 1 and [] and 2, not missing, missing or none, not 1 == 2, 0 and missing.x
1 if word else 2, 1 if nothing, 1 if 0 else 2 if 0 else 3, (1 if 0) is defined
numbers[0], numbers[-1], numbers[9], numbers.1, people.0.name, word[1], word[-4], table['c'].d, nothing.x, word.role
table['items'], table.items is callable, table.zzz, table[0], numbers['x'], people[0]['get']('age')
numbers[1:], numbers[:-1], numbers[::-1], numbers[::2], numbers[3:0:-2], numbers[-9:9], numbers[2:1], (1, 2)[1:]
word[1:4], word[-5:], word[::-1], word[:99], word[8:2:-3], word[none:2], word[4:2]
padded.strip(), padded.lstrip(), padded.rstrip(), word.strip('Hdé'), padded|trim, word|trim('Hé'), 5|trim, missing|trim
word.split(), padded.split(), ' a b  c '.split(none, 1)
'a,,b,'.split(','), 'a,b,c'.split(',', 1), ''.split(','), ''.split()
word.startswith('Hé'), word.endswith(('x', 'ld')), word.startswith(())
word.find('W'), word.rfind('l'), word.find('z'), word.rfind('')
word.replace('l', 'LL'), word.replace('l', '', 2), word|replace('ö', 0), 1001|replace(0, 'o', 1), '-'.join(table)
word.lower(), word.upper(), word|capitalize, 'straße ǆ ŉ'|upper, "İ ΟΔΟΣ ΣΑΣ. Σ Α'Σ"|lower, none|upper, ''.capitalize()
table.get('b'), table.get('z'), table.get('z', 5), table.keys()|list, table.values()|list, table.items()|list
table|items|list, missing|items|list, table|dictsort, table|dictsort(true)
{'a': 2, 'b': 1}|dictsort(by='value', reverse=true)
missing|default('x'), none|default('x'), ''|d('x', true), missing|default, 0|default(boolean=true, default_value=1)
word|length, table|count, missing|length, table.items()|length, word|list, table|list, numbers|length - 1
numbers|first, numbers|last, word|last, []|first, table|first
numbers|reverse|list, word|reverse, numbers|select|reverse
numbers|join, numbers|join(', '), people|join('/', attribute='name'), missing|join, floats|join(0)
people|map(attribute='pet.kind')|list, people|map(attribute='admin', default=0)|list, numbers|map('string')|list
['a b']|map('replace', ' ', '_')|list, nothing|map('upper')|list, table|items|map(attribute='0')|list
people|selectattr('admin')|list, people|rejectattr('age', 'equalto', 31)|list
people|selectattr('admin', 'undefined')|list|length
numbers|select('odd')|list, numbers|reject('in', [1, 2])|list
numbers|select('>', 1)|first, [0, 1]|select|list, not ([]|select)
numbers|sort, numbers|sort(reverse=true), people|sort(attribute='name')
people|sort(true, attribute='age'), ['b', 'C']|sort(case_sensitive=true)
numbers|min, numbers|max, people|max(attribute='age'), []|max
numbers|unique|list, people|unique(attribute='pet.kind')|list
'42'|int, ' -4.9 '|int, '1e2'|int, 'x'|int, '0x1'|int(7), 2.9|int, true|int, none|int, big[3]|int, ''|int
lines|indent, lines|indent(2, true), lines|indent('>', blank=true), ''|indent(first=true), 'a\r'|indent
table|tojson, floats|tojson, big|tojson, quotes|tojson, (1, 'a')|tojson, nothing|tojson, (floats[7] * 2)|tojson
table|tojson(indent=2), table|tojson(indent=0)
table|tojson(sort_keys=true, separators=(',', ':')), quotes|tojson(ensure_ascii=true)
quotes + ('<b>'|safe), (' <'|safe|trim) + '>', ('<'|safe) ~ '>', ('<'|safe) + ('>'|safe), ('<a'|safe)[:1] + '>'
range(3)|list, range(1, 7, 2)|list, range(3, 0, -1)|list, range(0)|length, range(5)[-1], range(9)[1::3]|list
dict(a=1), dict(table, b=2), namespace(a=1).a, namespace({'a': 1}, b=2).b, namespace(_a=1)._a, strftime_now('100%%')
9 is divisibleby 3, 9 is divisibleby(2), 2 is even, -3 is odd
1 is in numbers, 1 is not eq 2, 2 is ge 2, 0 is sameas false
""".strip().splitlines()

KIND_TESTS = [
    "defined",
    "undefined",
    "none",
    "boolean",
    "true",
    "false",
    "integer",
    "float",
    "number",
    "string",
    "mapping",
    "sequence",
    "iterable",
    "callable",
]
KINDS = "missing, none, true, false, 0, 1, big[2], 1.0, '', [], (), {}, range(1), table.keys(), []|select, range"

STATEMENTS = [
    "a {# note #} b\n  {# own line #}\nc {#- tight -#} d {#+ kept +#}\ne\n",
    "  {% if 1 %}\n  x\n\t{% endif %}\n  {{ 1 }}\n  {%+ if 1 +%}\n{% endif %} \n\n",
    "a\r\nb\rc{{ 'd\r\ne\\\nf' }} { } {x} %} }}\r\n",
    "{% if 0 %}a{% elif missing %}b{% elif word %}c{% else %}d{% endif %}",
    "{% for n in numbers %}{{ loop.index, loop.index0, loop.revindex, loop.revindex0, loop.first, loop.last,"
    " loop.length, loop.previtem, loop.nextitem }}{% endfor %}{{ n }}{{ loop }}",
    "{% for k, v in table.items() %}{{ k }}={{ v }};{% endfor %}{% for c in word %}{{ c }}.{% endfor %}",
    "{% for a, (b, c) in [(1, 'xy')] %}{{ c, b, a }}{% endfor %}{% for n in 1, 2 %}{{ n }}{% endfor %}",
    "{% for n in numbers if n > 1 %}{{ n, loop.last, loop.length }}{% else %}none{% endfor %}",
    "{% for n in missing %}x{% else %}none{% endfor %}{% for n in numbers %}{% break %}{% else %}broke{% endfor %}",
    "{% for n in numbers %}{% if n == 1 %}{% continue %}{% elif n == 2 %}{% break %}{% endif %}{{ n }}{% endfor %}",
    "{% for a in 'xy' %}{% set outer = loop %}{% for b in 'z' %}{{ outer.index, loop.index }}{% endfor %}{% endfor %}",
    "{% set s = namespace(go=1) %}{% for n in numbers if s.go %}{{ n }}{% set s.go = n > 1 %}{% endfor %}",
    "{% set x = 1 %}{% for n in numbers %}{{ x }}{% set x = x + n %}{{ x }}{% endfor %}{{ x }}",
    "{% if 1 %}{% set word = word[:2] %}{% endif %}{{ word }}{% set a, b = 1, 2 %}{{ b, a }}",
    "{% set t %} a{% set inner = 1 %}{{ inner }} {% endset %}[{{ t }}]{{ inner }}",
    "{% set s = namespace() %}{% set s.t | trim | upper %} a {% endset %}{{ s.t }}",
    "{% macro m(a, b=a ~ '!', c=none) %}{{ a, b, c }}{% endmacro %}"
    "{{ m(1) }}{{ m(1, c=2) }}{{ m() }}{{ m(b=0)|length }}",
    "{% macro down(n) %}{{ n }}{{ down(n - 1) if n }}{% endmacro %}{{ down(20) }}",
    "{% macro m() %}{{ late }}{{ n }}{% set late = 0 %}{% endmacro %}{% set late = 1 %}"
    "{% for n in [5] %}{{ m() }}{% endfor %}{{ late }}",
    "{% for n in [1] %}[{{ word }}{{ lines }}]{% endfor %}{% set word = 1 %}{% if 1 %}{% set lines = 2 %}{% endif %}",
    *(f"{{% for v in [{KINDS}] %}}{{{{ v is {test} }}}} {{% endfor %}}" for test in KIND_TESTS),
]

MISTAKES = {
    "\n\n{{ missing.x }}": "line 3: 'missing' is undefined",
    "{% if 1 %}\n{{ 1 +\n'a' }}{% endif %}": "line 3: cannot apply '+' to an integer and a string",
    "\n{% for n in numbers %}\n\n": "line 2: the block is never closed",
    "{% if 1 %}\n{% endfor %}": "line 2: 'endfor' matches no open block",
    "{{ 'a }}": "the string is never closed",
    "{# a": "the comment is never closed",
    "{{ 1": "expected '}}'",
    "{{ 1 2 }}": "expected the end of the tag, not '2'",
    "{{ }}": "expected an expression",
    "{{ 1 § }}": "unexpected character '§'",
    "{{ '\\x4' }}": "names no character",
    "{% break %}": "'break' is not directly inside a loop",
    "{{ 1 // 0 }}": "division by zero",
    "{{ nothing|length }}": "none has no length",
    "{{ numbers|select|length }}": "a generator has no length",
    "{% for n in nothing %}{% endfor %}": "none is not iterable",
    "{% set a, b = [1] %}": "too few values",
    "{% set table.a = 1 %}": "only a namespace's attributes",
    "{{ word|items|list }}": "'items' needs a dict",
    "{{ missing|tojson }}": "cannot be written as JSON",
    "{{ word|replace('a') }}": "'replace' needs the argument 'new'",
    "{% macro m(a) %}{% endmacro %}{{ m(1, a=2) }}": "'m' was given an argument that it does not take",
    "{{ word() }}": "a string cannot be called",
    "{{ range(100001) }}": "more than 100000 numbers",
}

REFUSALS = {
    "{% include 'x' %}": "the tag 'include'",
    "{% raw %}{{ ${% endraw %}": "the tag 'raw'",
    "{% if 0 %}{{ word|wordwrap }}{% endif %}": "the filter 'wordwrap'",
    "{{ word is lower }}": "the test 'lower'",
    "{{ word.zfill(3) }}": "'zfill' of a string",
    "{% set _ = numbers.append(1) %}": "'append' of a list",
    "{{ '%s' % word }}": "formatting a string with '%'",
    "{{ 2 ** 3 }}": "the operator '**'",
    "{{ big[0] + 1 }}": "arithmetic past 64 bits",
    "{{ {1: 2} }}": "an integer as a dict's key",
    "{{ table.items }}": "printing a function",
    "{{ joiner() }}": "the function 'joiner'",
    "{% for n in numbers recursive %}{% endfor %}": "a recursive loop",
    "{% for n in numbers %}{{ loop.cycle(1) }}{% endfor %}": "'loop.cycle'",
    "{% macro m() %}{{ varargs }}{% endmacro %}": "'varargs'",
    "{% set g = numbers|select %}{{ g|list, g|list }}": "reading a generator twice",
}

NESTED = "{% set s = namespace(v=[]) %}{% for i in range(9999) %}{% set s.v = [s.v] %}{% endfor %}"
EXCESSES = {
    "recursion": ("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "levels deep"),
    "parentheses": ("{{ " + "(" * 99999, "levels deep"),
    "negations": ("{{ " + "not " * 99999 + "1 }}", "levels deep"),
    "blocks": ("{% if 1 %}" * 99999, "levels deep"),
    "branches": ("{% if 0 %}" + "{% elif 0 %}" * 99999, "levels deep"),
    "operands": ("{{ 1" + " + 1" * 99999 + " }}", "levels deep"),
    "printed value": (NESTED + "{{ s.v }}", "levels deep"),
    "JSON value": (NESTED + "{{ s.v|tojson }}", "levels deep"),
    "compared value": (NESTED + "{{ s.v == s.v }}", "levels deep"),
    "work": ("{% set r = range(99999) %}{% for a in r %}{{ -1 in r }}{% endfor %}", "steps"),
    "output": ("{% set s = 'x' * 9999 %}{% for a in range(99999) %}{{ s }}{% endfor %}", "writes more than"),
    "memory": ("{{ [0] * 999999999 }}", "MiB of memory"),
}


def render(*sources, variables=VARIABLES):
    return ours([{"template": source, "variables": variables} for source in sources])


def assert_renders_as_jinja2(source, variables=VARIABLES):
    expected = reference(source, variables)
    assert expected.error is None
    assert render(source, variables=variables) == [expected]


@pytest.mark.filterwarnings("ignore:invalid escape sequence")
@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_expressions_equal_jinja2(expression):
    assert_renders_as_jinja2("{{ " + expression + " }}")


@pytest.mark.parametrize("source", STATEMENTS)
def test_statements_equal_jinja2(source):
    assert_renders_as_jinja2(source)


def test_a_generation_block_renders_as_its_body():
    assert render("a{% generation %}{{ 1 }}{% endgeneration %}b") == [Outcome(text="a1b")]


@pytest.mark.parametrize("expression", ["c|trim", "c|lower", "c|upper", "[c]", "c|tojson(true)"])
def test_every_character_is_treated_as_python_treats_it(expression):
    # Versions of Unicode differ in what they assign, so this keeps to the characters of an old one.
    characters = map(chr, range(sys.maxunicode + 1))
    known = [c for c in characters if unicodedata.ucd_3_2_0.category(c) not in ("Cn", "Co", "Cs", "Lo")]
    source = "{% for c in characters %}{{ " + expression + " }}~{% endfor %}"
    variables = {"characters": known}
    [outcome] = render(source, variables=variables)
    assert outcome.text.split("~") == reference(source, variables).text.split("~")


@pytest.mark.parametrize(("source", "message"), MISTAKES.items())
def test_a_mistake_fails_as_in_jinja2_and_names_its_cause(source, message):
    [outcome] = render(source)
    assert reference(source, VARIABLES).error
    assert message in outcome.error
    assert not outcome.unsupported


@pytest.mark.parametrize(("source", "name"), REFUSALS.items())
def test_what_is_outside_the_subset_is_refused_by_name(source, name):
    [outcome] = render("\n" + source)
    assert outcome.unsupported
    assert outcome.error.startswith("line 2: ")
    assert name in outcome.error


def test_raise_exception_gives_the_message_alone():
    assert render("text\n{{ raise_exception('No ' ~ 1) }}") == [Outcome(error="No 1")]


@pytest.mark.parametrize("excess", EXCESSES)
def test_a_runaway_template_meets_a_limit_and_the_next_one_renders(excess):
    source, message = EXCESSES[excess]
    stopped, following = render(source, "{{ 1 }}")
    assert message in stopped.error
    assert following.text == "1"


def random_layout(rng, depth=0):
    def space():
        return "".join(rng.choices(["", " ", "\t", "\n", "\r\n", "\xa0", "x"], k=rng.randrange(4)))

    def tag(opener, content, closer):
        signs = ["", "", "-"] if closer == "}}" else ["", "", "-", "+"]
        return f"{space()}{opener}{rng.choice(signs)} {content} {rng.choice(signs)}{closer}{space()}"

    parts = [tag("{{", "1", "}}"), tag("{#", "note", "#}"), space()]
    if depth < 2:
        parts.append(tag("{%", "if 1", "%}") + random_layout(rng, depth + 1) + tag("{%", "endif", "%}"))
    return "".join(rng.choices(parts, k=3))


def random_block(rng, depth=0, in_loop=False):
    name, other = rng.choices("abc", k=2)
    forms = [f"{{{{ {name} }}}},", f"{{% set {name} = {other} ~ {rng.randrange(9)} %}}"]
    if in_loop:
        forms.append(f"{{% if {name} %}}{{% {rng.choice(['break', 'continue'])} %}}{{% endif %}}")
    if depth < 3:
        forms += [
            f"{{% if {name} %}}<same>{{% else %}}<same>{{% endif %}}",
            f"{{% for {name} in 'pq' if {name} != {other} %}}<loop>{{% else %}}<same>{{% endfor %}}",
            f"{{% set {name} %}}<apart>{{% endset %}}",
            f"{{% macro m{depth}({name}) %}}<apart>{{% endmacro %}}{{{{ m{depth}({other}) }}}}",
        ]
    block = "".join(rng.choices(forms, k=rng.randrange(1, 4)))
    for hole, inside_loop in (("<same>", in_loop), ("<loop>", True), ("<apart>", False)):
        while hole in block:
            block = block.replace(hole, random_block(rng, depth + 1, inside_loop), 1)
    return block


@pytest.mark.parametrize("make_source", [random_layout, random_block])
def test_random_white_space_and_scopes_equal_jinja2(make_source):
    rng = random.Random(1)
    sources = [make_source(rng) for _ in range(400)]
    for source, outcome in zip(sources, render(*sources, variables={"a": "A"}), strict=True):
        assert outcome == reference(source, {"a": "A"}), source


ATOMS = [
    *VARIABLES,
    *[
        "missing",
        "none",
        "true",
        "0",
        "1",
        "2",
        "-1",
        "2.5",
        "''",
        "'l'",
        "'b'",
        "'name'",
        "[]",
        "(1,'l')",
        "{'b':1}",
        "range(3)",
    ],
]
FORMS = [
    *(
        f"@ {symbol} @"
        for symbol in [*["+", "-", "*", "/", "//", "%", "~", "==", "!=", "<", ">=", "in", "and", "or"], "not in"]
    ),
    *(
        f"@|{name}"
        for name in [
            "length",
            "list",
            "first",
            "last",
            "reverse",
            "join",
            "string",
            "safe",
            "trim",
            "upper",
            "int",
            "tojson",
        ]
    ),
    *(
        f"@|{name}"
        for name in ["sort", "min", "dictsort", "indent", "items|list", "unique|list", "select|list", "capitalize"]
    ),
    *(f"@ is {test}" for test in KIND_TESTS),
    *["not @", "-@", "@ if @ else @", "@[@]", "@[@:@]", "@[::@]", "@.b", "[@, @]", "@|default(@, @)", "@|join(@)"],
    *["@.split(@)", "@.get(@)", "@.strip(@)", "@.startswith(@)", "@|map(attribute=@)|list", "@|replace(@, @)"],
]


def random_expression(rng, depth):
    if depth == 0:
        return rng.choice(ATOMS)
    first, *rest = rng.choice(FORMS).split("@")
    return "(" + first + "".join(random_expression(rng, rng.randrange(depth)) + part for part in rest) + ")"


def test_a_random_expression_is_never_rendered_differently():
    rng = random.Random(2)
    sources = ["{{ " + random_expression(rng, rng.randint(1, 3)) + " }}" for _ in range(4000)]
    rendered = [
        (source, outcome) for source, outcome in zip(sources, render(*sources), strict=True) if not outcome.error
    ]
    assert len(rendered) > len(sources) / 2
    for source, outcome in rendered:
        assert outcome == reference(source, VARIABLES), source
