"""Says in plain words what is wrong with a request's body."""

from collections import Counter
from typing import Any

from pydantic import ValidationError

_KINDS = {
    "bool_type": "true or false",
    "dict_type": "an object",
    "finite_number": "a finite number",
    "float_type": "a number",
    "int_parsing": "a whole number",
    "int_type": "a whole number",
    "list_type": "a list",
    "model_attributes_type": "an object",
    "model_type": "an object",
    "string_type": "text",
}
_LIMITS = {
    "greater_than": "must be above {gt}",
    "greater_than_equal": "must be at least {ge}",
    "less_than_equal": "must be at most {le}",
    "missing": "is required",
    "too_long": "has {actual_length} items, past the limit of {max_length}",
    "too_short": "is empty",
    "union_tag_invalid": "has the type '{tag}', which is not supported; it may be {expected_tags}",
    "value_error": "{error}",
}
Place = tuple[str | int, ...]


def explain(error: ValidationError, body: Any) -> tuple[str, str | None]:
    """The message, and the name of the field that it is about.

    A value that may have several forms has a problem for each. The one that got furthest into it says most.
    """
    problems = [(_place(each["loc"], body, each["type"] == "missing"), each) for each in error.errors()]
    field = problems[0][0][:1]
    own = [(place, each) for place, each in problems if place[:1] == field]
    of_form = Counter(each["loc"][:2] for _, each in own)
    place, problem = max(own, key=lambda pair: _relevance(pair[0], pair[1], of_form[pair[1]["loc"][:2]]))
    name = (
        "".join(f"[{part}]" if isinstance(part, int) else f".{part:.60}" for part in place)[1:] or "the body"
    )
    kind, context = problem["type"], problem.get("ctx", {})
    if kind == "literal_error":
        cause = f"is {problem['input']!r:.60}, which is not supported; it may be {context['expected']}"
    elif kind in _KINDS:
        # Inside a list, only the closest form counts.
        rivals = [
            each
            for at, each in own
            if at == place and of_form[each["loc"][:2]] == of_form[problem["loc"][:2]]
        ]
        kinds = {_KINDS[each["type"]] for each in rivals if each["type"] in _KINDS}
        cause = f"must be {' or '.join(sorted(kinds))}"
    else:
        cause = _LIMITS.get(kind, "is not supported").format_map(context)
    return f"{name} {cause:.300}", str(field[0]) if field else None


def _place(location: Place, body: Any, is_missing: bool) -> Place:
    """The location, without the names that the validator gives to the forms of a value."""
    place = []
    for part in location:
        is_index = isinstance(body, list) and isinstance(part, int)
        if is_index or (isinstance(body, dict) and part in body):
            place.append(part)
            body = body[part]
    return (*place, *location[-1:] * is_missing)


def _relevance(place: Place, problem: Any, of_its_form: int) -> tuple[Any, ...]:
    """Orders problems: a list's length, the deepest place, the closest form, the earliest item, its type."""
    kind, indices = problem["type"], [-part for part in place if isinstance(part, int)]
    return kind == "too_long", len(place), -of_its_form, indices, place[-1:] == ("type",), kind not in _KINDS
