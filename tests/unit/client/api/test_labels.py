import pytest

from vnodeslice._api.labels import check_selector, selector_text


def expression(operator, *values):
    return {"matchExpressions": [{"key": "k", "operator": operator, "values": list(values)}]}


@pytest.mark.parametrize(
    ("selector", "text"),
    [
        ({}, ""),
        ({"matchLabels": None}, ""),
        ({"example.com/a": "b", "c": ""}, "example.com/a=b,c="),
        ({"matchLabels": "a-value"}, "matchLabels=a-value"),
        ({"matchLabels": {"a": "b"}, **expression("In", "x", "y")}, "a=b,k in (x,y)"),
        (expression("NotIn", "x"), "k notin (x)"),
        (expression("Exists"), "k"),
        (expression("DoesNotExist"), "!k"),
    ],
)
def test_a_selector_from_an_object_is_written_as_text(selector, text):
    assert selector_text(selector) == text


@pytest.mark.parametrize(
    "selector",
    [
        {"a": "b,c=d"},
        {"a": 1},
        {"matchLabel": {"a": "b"}},
        {"matchLabels": {}, "a": "b"},
        {"matchExpressions": [{"operator": "Exists"}]},
        expression("In"),
        expression("Exists", "x"),
        expression("Equals", "x"),
    ],
)
def test_a_malformed_selector_is_refused_instead_of_matching_something_else(selector):
    with pytest.raises(ValueError, match="label"):
        selector_text(selector)


@pytest.mark.parametrize("text", ["a..b/c", "a.-b/c=d", "-a", "a=b-", "a>b"])
def test_a_selector_that_an_api_server_would_refuse_is_refused(text):
    check_selector("a.b/c=d,e>1,!f")
    with pytest.raises(ValueError, match=r"cannot be the (key|value) of a label"):
        check_selector(text)
