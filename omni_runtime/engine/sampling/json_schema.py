"""From a caller's JSON Schema to a rule for llguidance, or to an error that names the keyword.

The rule may allow less than the schema does, and never more.
"""

import json
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from ...errors import InputError
from ...request.structured_outputs import schema_text

_Node = dict[str, Any]

# A model may lay JSON out as it has learnt to. With no bound, a small one writes only white space.
_LAYOUT = {"whitespace_pattern": r" |\n {0,32}|\n\t{1,8}"}
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_MAX_DEPTH, _MAX_PROPERTIES, _MAX_REFERENCES, _MAX_COUNT = 32, 2000, 500, 100_000
_MAX_EXACT = 2**53 - 1  # llguidance reads numbers as floats.

_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_BRANCHES = ("allOf", "anyOf", "oneOf")
_INNER = (*_BRANCHES, "items", "prefixItems", "additionalItems", "additionalProperties")
_OF_OBJECTS = {"properties", "required", "additionalProperties", "patternProperties"}
_OF_OBJECTS |= {"minProperties", "maxProperties"}
_COUNTS = ("minItems", "maxItems", "minProperties", "maxProperties", "minLength", "maxLength")
# Without `$schema`, every keyword counts, whichever draft brought it.
_NOTES = (
    "$schema $comment title description default examples deprecated contentSchema discriminator "
    "nullable x-guidance"
)
_UNSUPPORTED = (
    "not if then else contains minContains maxContains uniqueItems propertyNames dependencies "
    "dependentRequired dependentSchemas unevaluatedItems unevaluatedProperties $dynamicRef "
    "$recursiveRef"
)
_WITHOUT_EFFECT: dict[str, list[Any]] = {
    "uniqueItems": [False],
    "propertyNames": [True, {}, {"type": "string"}],
    "unevaluatedItems": [True],
    "unevaluatedProperties": [True],
}

_ANY_TEXT = ("binary", "password", "path", "file-path", "directory-path")
_NARROWER = dict.fromkeys(("url", "uri-reference", "iri", "iri-reference"), "uri")
_NARROWER |= {"idn-email": "email", "idn-hostname": "hostname"}
_NARROWER |= {f"uuid{version}": "uuid" for version in range(1, 9)}
# llguidance's own let in a year 0, a 29 February in any year, and a second 60.
_LEAP = "(0[48]|[2468][048]|[13579][26])"
_DATE = rf"([1-9]\d{{3}}-(0[^2]-..|1.-..|02-([01].|2[0-8]))|([1-9]\d{_LEAP}|[2468]000)-02-29)"
_TIME = r"..:..:[0-5].(\.\d{1,6})?(Z|[+-]..:..)"
_PATTERNS = {"date": f"^{_DATE}$", "time": f"^{_TIME}$", "date-time": f"^{_DATE}T{_TIME}$"}
_PATTERNS |= {f"uuid{version}": f"^.{{14}}{version}.{{4}}[89ab]" for version in range(1, 9)}
_PATTERNS |= {"email": r"^[\w.+-]+@[^.\[]+(\.[^.]+)*\.[a-z]{2,}$"}
_PYDANTIC_DECIMAL = "^(?!^[-+.]*$)"
_ZOD_EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@"
    r"([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
)


def json_rule(schema: Any) -> str:
    """`%json {...}`, for a Lark grammar. Raises `InputError` if the schema cannot be kept to."""
    root = json.loads(schema_text(schema))
    nodes = list(_walk(root, "#", 0))
    if sum(len(_mapping(node, "properties")) for _, node in nodes) > _MAX_PROPERTIES:
        raise InputError(f"the schema is too large: it may have {_MAX_PROPERTIES:,} 'properties'")
    if len({str(node["$ref"]) for _, node in nodes if "$ref" in node}) > _MAX_REFERENCES:
        raise InputError(f"the schema is too large: '$ref' may name {_MAX_REFERENCES} schemas")
    for path, node in nodes:
        try:
            _rewrite(node, root)
        except InputError as error:
            raise InputError(f"the schema at {path[:200]}: {error}") from None
    if not any(_combines(node) for _, node in nodes):
        for _, node in nodes:
            _close(node)
    if problem := _problem(root):
        raise InputError(_located(nodes) or f"the schema: {problem}")
    if _is_endless(root, {str(node["$ref"]) for _, node in nodes if "$ref" in node}):
        raise InputError("the schema: no value can end, as '$ref' always leads round again")
    return _rule(root)


def on_one_line(rule: str) -> str:
    """A JSON rule with the layout of `json.dumps`. Any other rule stays as it is."""
    kind, _, text = rule.partition(" ")
    return _rule(json.loads(text), _ONE_LINE) if kind == "%json" else rule


def _rule(node: _Node, layout: _Node = _LAYOUT) -> str:
    return f"%json {json.dumps(node | {'x-guidance': layout})}"


def _problem(node: _Node) -> str:
    problem = problem_of(_rule(node))
    if "coerce_one_of" in problem:
        return "'oneOf' needs branches that differ in type or in a required constant; use 'anyOf'"
    return problem


def problem_of(rule: str) -> str:
    """Why llguidance refuses a Lark rule. It is empty if it does not."""
    from llguidance import LLMatcher

    return brief(LLMatcher.validate_grammar(f"start: {rule}"))


def brief(problem: str) -> str:
    """llguidance's message, without its place in a grammar that the caller never saw."""
    lines = [line for line in problem.splitlines() if not re.match(r"\s*(\d+ )?\||\s*\^+$", line)]
    text = " ".join(" ".join(lines).split())
    return re.sub(r"(at )?\d+\(\d+\): | <non-verbose/>|failed to compile JSON schema: ", "", text)[
        :300
    ]


def _located(nodes: list[tuple[str, _Node]]) -> str | None:
    """The innermost part that fails by itself."""
    for path, node in nodes:
        if '"$ref"' not in json.dumps(node) and (problem := _problem(node)):
            return f"the schema at {path[:200]} ({', '.join(node)[:200]}): {problem}"
    return None


def _mapping(node: _Node, keyword: str) -> _Node:
    return value if isinstance(value := node.get(keyword), dict) else {}


def _list(node: _Node, keyword: str) -> list[Any]:
    return value if isinstance(value := node.get(keyword), list) else []


def _walk(node: Any, path: str, depth: int) -> Iterator[tuple[str, _Node]]:
    """Each schema, after those inside it. What is malformed is left for llguidance to refuse."""
    if not isinstance(node, dict):
        return
    if depth > _MAX_DEPTH:
        raise InputError(f"the schema at {path[:200]} is nested more than {_MAX_DEPTH} deep")
    for keyword in _MAPS:
        for name, inner in _mapping(node, keyword).items():
            yield from _walk(inner, f"{path}/{keyword}/{name}", depth + 1)
    for keyword in _INNER:
        yield from _walk(node.get(keyword), f"{path}/{keyword}", depth + 1)
        for index, inner in enumerate(_list(node, keyword)):
            yield from _walk(inner, f"{path}/{keyword}/{index}", depth + 1)
    yield path, node


def _rewrite(node: _Node, root: _Node) -> None:
    for keyword in _NOTES.split():
        node.pop(keyword, None)
    if node.get("not") in ({}, True):  # As zod writes "undefined".
        del node["not"]
        node["allOf"] = [False]
    _name_properties(node, root)
    for keyword in _UNSUPPORTED.split():
        if keyword in node and node.pop(keyword) not in _WITHOUT_EFFECT.get(keyword, []):
            raise InputError(f"'{keyword}' is not supported")
    if "$ref" in node and not str(node["$ref"]).startswith("#"):
        raise InputError("'$ref' may only name a part of the same schema, as '#/$defs/Name' does")
    if "prefixItems" in node and "additionalItems" in node:
        raise InputError("'additionalItems' does not go with 'prefixItems'; use 'items'")
    _check_numbers(node)
    _rewrite_text(node)
    _tell_apart(node, root)


def _name_properties(node: _Node, root: _Node) -> None:
    """As pydantic writes a dict whose keys are an enum."""
    names = _list(_resolved(node.get("propertyNames"), root), "enum")
    is_plain = _resolved(node.get("propertyNames"), root).keys() <= {
        "enum",
        "type",
        *_NOTES.split(),
    }
    if names and is_plain and not node.keys() & {"properties", "patternProperties"}:
        value = node.get("additionalProperties", True)
        if len(names) * len(json.dumps(value)) <= _MAX_COUNT and len(names) <= _MAX_PROPERTIES:
            node["properties"] = {name: value for name in names if isinstance(name, str)}
            node["additionalProperties"] = False
            del node["propertyNames"]


def _check_numbers(node: _Node) -> None:
    for keyword in _COUNTS:
        if isinstance(count := node.get(keyword), int) and count > _MAX_COUNT:
            if keyword.startswith("min"):
                raise InputError(f"'{keyword}' may be {_MAX_COUNT:,} at most")
            node[keyword] = _MAX_COUNT
    least = node.get("minProperties")
    if isinstance(least, int) and least > len(_list(node, "required")) + 1:
        # Nothing would keep a model from writing one key twice.
        raise InputError("'minProperties' may ask for only one more key than 'required' names")
    for keyword in ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum"):
        if isinstance(bound := node.get(keyword), int | float) and abs(bound) > _MAX_EXACT:
            if (bound > 0) != ("aximum" in keyword):
                raise InputError(f"'{keyword}' asks for numbers beyond ±{_MAX_EXACT}")
            node[keyword] = _MAX_EXACT if bound > 0 else -_MAX_EXACT
    for keyword in ("const", "enum"):
        if _is_inexact(node.get(keyword), 0):
            raise InputError(f"'{keyword}' is nested too deeply, or holds too large a number")


def _is_inexact(value: Any, depth: int) -> bool:
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return depth > _MAX_DEPTH or any(_is_inexact(item, depth + 1) for item in items)
    return isinstance(value, int | float) and abs(value) > _MAX_EXACT


def _rewrite_text(node: _Node) -> None:
    if {"type": "number"}.items() <= next(iter(_objects(node, "anyOf")), {}).items():
        # A Decimal may also be a string, whose pattern looks ahead. The number is enough.
        for branch in _objects(node, "anyOf"):
            if str(branch.get("pattern")).startswith(_PYDANTIC_DECIMAL):
                node["anyOf"].remove(branch)
    if not isinstance(name := node.get("format"), str):
        return
    if (name, node.get("pattern")) == ("email", _ZOD_EMAIL):
        del node["pattern"]  # It looks ahead, and ours is narrower.
    if name in _ANY_TEXT:
        del node["format"]
    elif name in _NARROWER:
        node["format"] = _NARROWER[name]
    if name in _PATTERNS:
        node.setdefault("pattern", _PATTERNS[name])


def _objects(node: _Node, keyword: str) -> list[_Node]:
    return [branch for branch in _list(node, keyword) if isinstance(branch, dict)]


def _resolved(node: Any, root: _Node) -> _Node:
    """What a bare `$ref` names, or the schema itself. It is empty if there is no such thing."""
    if isinstance(node, dict) and "$ref" in node:
        if not node.keys() <= {"$ref", *_NOTES.split()}:
            return {}
        path, node = unquote(str(node["$ref"])).split("/"), root
        for step in path[1:]:
            node = _mapping(node, step.replace("~1", "/").replace("~0", "~"))
    return node if isinstance(node, dict) else {}


def _tell_apart(node: _Node, root: _Node) -> None:
    """A `oneOf` of objects with a tag is an `anyOf`. llguidance cannot see that behind `$ref`."""
    branches = [_resolved(branch, root) for branch in _list(node, "oneOf")]
    if not branches or "anyOf" in node or any(b.get("type") != "object" for b in branches):
        return
    for tag in _mapping(branches[0], "properties"):
        fields = [_resolved(_mapping(branch, "properties").get(tag), root) for branch in branches]
        allowed = [[f["const"]] if "const" in f else _list(f, "enum") for f in fields]
        values = [value for own in allowed for value in own]
        is_simple = all(isinstance(value, str | int) for value in values)
        if all(allowed) and is_simple and len(set(values)) == len(values):
            for branch in branches:  # A tag that has a default is not required.
                if tag not in _list(branch, "required"):
                    branch["required"] = [*_list(branch, "required"), tag]
            node["anyOf"] = node.pop("oneOf")
            return


def _is_endless(root: _Node, references: set[str]) -> bool:
    ending: set[str] = set()

    def can_end(node: Any) -> bool:
        if not isinstance(node, dict):
            return True
        needed = list(_list(node, "allOf"))
        if node.get("type") == "object":
            needed += map(_mapping(node, "properties").get, map(str, _list(node, "required")))
        if node.get("type") == "array" and node.get("minItems"):
            needed += _list(node, "prefixItems")[:1] or [node.get("items")]
        choices = [_list(node, keyword) or [True] for keyword in ("anyOf", "oneOf")]
        return (
            ("$ref" not in node or str(node["$ref"]) in ending)
            and all(map(can_end, needed))
            and all(any(map(can_end, branches)) for branches in choices)
        )

    targets = {name: _resolved({"$ref": name}, root) for name in references}
    while found := {name for name in references - ending if can_end(targets[name])}:
        ending |= found
    return not can_end(root)


def _combines(node: _Node) -> bool:
    """Whether an object may have to fit two schemas, or must not."""
    parts = [
        bool(node.keys() & _OF_OBJECTS),
        *(k in node for k in ("$ref", "anyOf", "enum", "const")),
    ]
    return "oneOf" in node or sum(parts) + len(_list(node, "allOf")) > 1


def _close(node: _Node) -> None:
    """A model that may make up more keys seldom stops."""
    properties = _mapping(node, "properties")
    names_all = all(
        isinstance(name, str) and name in properties for name in _list(node, "required")
    )
    if properties and names_all and "minProperties" not in node:
        node.setdefault("additionalProperties", False)
