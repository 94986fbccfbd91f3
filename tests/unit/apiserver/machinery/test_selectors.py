import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vnodeslice_server.machinery.errors import StatusError
from vnodeslice_server.machinery.limits import MAX_SELECTOR_LENGTH, MAX_SELECTOR_TERMS
from vnodeslice_server.machinery.selectors import FieldTerm, parse_fields, parse_labels

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)

LABELS = {"app": "web", "n": "7", "blank": "", "in": "notin", "example.com/tier": "a"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", True),
        ("app", True),
        ("!app", False),
        ("! gone", True),
        ("app=web", True),
        (" app == web ", True),
        ("app!=web", False),
        ("gone!=web", True),
        ("app in (db, web)", True),
        ("app notin (db,web)", False),
        ("gone notin (db)", True),
        ("gone in ()", False),
        ("blank in ()", True),
        ("blank in (a,)", True),
        ("blank=", True),
        ("blank=,app=web", True),
        ("gone=", False),
        ("n>6", True),
        ("n>7", False),
        ("n<8", True),
        ("app>0", False),
        ("gone<8", False),
        ("in in (notin)", True),
        ("example.com/tier=a,app=db", False),
    ],
)
def test_label_selector_matches(text, expected):
    assert parse_labels(text).matches(LABELS) is expected


@pytest.mark.parametrize(
    "text",
    [
        *(
            ",",
            "a,",
            ",a",
            "a b",
            "=a",
            "!",
            "!a=b",
            "a=b=c",
            "a===b",
            "a in",
            "a in b",
            "a in (b",
            "a in (b c)",
        ),
        *("a>", "a>b", "a>-1", "a>9223372036854775808", "a>٣", "a/b/c", "-a", "a=é", "a=" + "b" * 64, "a\0"),
    ],
)
def test_malformed_label_selector_is_a_bad_request(text):
    with pytest.raises(StatusError) as raised:
        parse_labels(text)
    assert raised.value.code == 400
    assert raised.value.message.isprintable()


def test_equal_selectors_compare_and_hash_equal():
    assert (
        len({parse_labels("a=1,b notin (x,y),n>07"), parse_labels("n>7, b notin (y,x), a in (1), a==1")}) == 1
    )
    assert parse_labels("a=1") != parse_labels("a!=1")
    assert parse_labels("a")
    assert not parse_labels(" ")


keys = st.sampled_from(["a", "b", "in", "x.io/c"])
values = st.sampled_from(["", "1", "20", "v", "notin"])


@st.composite
def requirements(draw):
    """A requirement as text, and as a function."""
    key, value, several = draw(keys), draw(values), draw(st.lists(values, min_size=1, max_size=3))
    return draw(
        st.sampled_from(
            [
                (key, lambda labels: key in labels),
                (f"!{key}", lambda labels: key not in labels),
                (f"{key}={value}", lambda labels: labels.get(key) == value),
                (f"{key} != {value}", lambda labels: labels.get(key) != value),
                (f"{key} in ({','.join(several)})", lambda labels: labels.get(key) in several),
                (f"{key} notin({' , '.join(several)})", lambda labels: labels.get(key) not in several),
                (f"{key}>5", lambda labels: labels.get(key) == "20"),
                (f"{key}<5", lambda labels: labels.get(key) == "1"),
            ]
        )
    )


@seeded
@given(st.lists(requirements(), max_size=3), st.dictionaries(keys, values))
def test_a_selector_is_the_conjunction_of_its_requirements_in_any_order(parts, labels):
    selector = parse_labels(",".join(text for text, _ in parts))
    assert selector.matches(labels) == all(holds(labels) for _, holds in parts)
    assert selector == parse_labels(",".join(text for text, _ in reversed(parts)))


@seeded
@given(st.lists(st.sampled_from([*"ab1=!(),<> \\/\n\0é", " in ", " notin "]), max_size=10).map("".join))
def test_any_text_parses_or_is_a_bad_request(text):
    for parse in (parse_labels, parse_fields):
        try:
            assert parse(text) == parse(text)
        except StatusError as error:
            assert error.code == 400
            assert error.message.isprintable()


def test_field_terms_are_sorted_and_untrimmed():
    assert parse_fields("b!=2,,a== 1,a= 1,") == (FieldTerm("a", " 1", False), FieldTerm("b", "2", True))
    assert parse_fields("") == ()


@pytest.mark.parametrize("text", ["a", "a=b=c", "a=b\\", "a=\\n", "a=1,b", "a in (b)"])
def test_malformed_field_selector_is_a_bad_request(text):
    with pytest.raises(StatusError) as raised:
        parse_fields(text)
    assert raised.value.code == 400


@seeded
@given(st.text("a\\,=! \n"), st.booleans())
def test_any_field_value_survives_escaping(value, negated):
    escaped = value.replace("\\", "\\\\").replace(",", "\\,").replace("=", "\\=")
    terms = parse_fields(f"z=1,f{'!=' if negated else '='}{escaped}")
    assert terms == (FieldTerm("f", value, negated), FieldTerm("z", "1", False))


@pytest.mark.parametrize("parse", [parse_labels, parse_fields])
def test_the_terms_and_the_length_of_a_selector_are_limited(parse):
    most = ",".join(f"a!={number}" for number in range(MAX_SELECTOR_TERMS))
    assert parse(most) == parse(f"{most},a!=0")
    with pytest.raises(StatusError, match="64 terms"):
        parse(f"{most},b=1")
    longest = "a=b".ljust(MAX_SELECTOR_LENGTH)
    assert parse(longest)
    with pytest.raises(StatusError, match="16384 characters"):
        parse(longest + " ")
