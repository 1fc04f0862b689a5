"""What a schema lets through validates, and what cannot be kept to is refused by name."""

import datetime
import enum
import json
import random
import uuid
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import pydantic
import pytest
from jsonschema import Draft202012Validator
from openai.lib._pydantic import to_strict_json_schema
from pydantic import BaseModel, Field
from tiny_grammars import END, TOKENIZER, accepts, grammar_for, tokens_of

from omni_runtime import InputError, SamplingParams


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blå"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    friends: list["Pet"] = []


class Dog(BaseModel):
    kind: Literal["dog", "puppy"]
    weight: float = Field(gt=0, le=80, description="In kg")


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]


class Home(BaseModel):
    pet: Pet
    colour: Colour = Field(default=Colour.RED, description="Of the door")
    note: str | None = Field(default=None, max_length=3, deprecated=True)
    rooms: dict[Colour, int]
    place: tuple[int, bool]
    title: Literal[1, "not", None]


class Formats(BaseModel):
    day: datetime.date
    moment: datetime.datetime
    hour: datetime.time
    key: uuid.UUID
    random_key: pydantic.UUID4
    path: Path
    secret: pydantic.SecretStr


def random_text(grammar, seed):
    """A walk through the masks, which leans to what closes and what opens the next item."""
    rng, reply = random.Random(seed), []
    marks = [END, *tokens_of('"'), *tokens_of("]},")]
    while END not in reply:
        bits = grammar.follow(reply).result().bits
        allowed = np.flatnonzero(np.unpackbits(bits, bitorder="little")).tolist()
        likely = [token for token in marks if token in allowed]
        reply.append(rng.choice(likely if likely and rng.random() < 0.6 else allowed))
    assert grammar.is_whole(reply[:-1])
    return TOKENIZER.decode(reply)


@pytest.mark.parametrize("model", [Home, Formats])
@pytest.mark.parametrize("strict", [False, True])
def test_whatever_a_pydantic_schema_lets_through_is_valid(model, strict):
    schema = to_strict_json_schema(model) if strict else model.model_json_schema()
    texts = {random_text(grammar_for(json=schema), seed) for seed in range(8)}
    assert len(texts) == 8
    for text in texts:
        Draft202012Validator(schema).validate(json.loads(text))
        model.model_validate_json(text)


def of(**properties):
    return {"type": "object", "properties": properties}


TEXT, WHOLE = {"type": "string"}, {"type": "integer"}
LOOKS_AHEAD = {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}
ZODS_EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+"
    r"[A-Za-z]{2,}$"
)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (of(a=WHOLE), '{\n  "a": 1\n}', '{"a": 1, "b": 2}'),
        (of(a=WHOLE), '{"a":1}', '{"a":\n\n1}'),
        (of(a=WHOLE) | {"additionalProperties": True}, '{"a": 1, "b": 2}', '{"a": ""}'),
        (of(a=WHOLE) | {"required": ["b"]}, '{"b": null}', "{}"),
        ({"allOf": [of(a=WHOLE), of(b=TEXT)], "required": ["a", "b"]}, '{"a":1,"b":""}', "{}"),
        (of(**{"not": WHOLE, "default": {"const": {"title": 1}}}), '{"default":{"title":1}}', "1"),
        ({"$schema": "http://json-schema.org/draft-04/schema#", "const": 1}, "1", "2"),
        ({"type": "string", "format": "date"}, '"2024-02-29"', '"2023-02-29"'),
        ({"type": "string", "format": "email"}, '"a.b@c.org"', '"a@b"'),
        (
            {"type": "string", "format": "email", "pattern": ZODS_EMAIL},
            '"a.b@c.org"',
            '"a..b@c.org"',
        ),
        ({"type": "integer", "format": "int64", "maximum": 2**63 - 1}, "5", str(2**63)),
        ({"anyOf": [{"type": "number"}, LOOKS_AHEAD]}, "1.5", '"."'),
        ({"anyOf": [{"not": {}}, TEXT]}, '""', "1"),
        ({"type": "array", "uniqueItems": False, "maxItems": 10**12}, "[1, 1]", "{}"),
        ({"oneOf": [TEXT, WHOLE]}, "1", "null"),
        ({"const": "<end_of_utterance>\ufdd0"}, None, '""'),
    ],
)
def test_what_is_let_through(schema, good, bad):
    assert not accepts(grammar_for(json=schema), bad)
    assert good is None or accepts(grammar_for(json=schema), good)
    text = random_text(grammar_for(json=schema), 0)
    Draft202012Validator(schema).validate(json.loads(text))


def nested(depth):
    return of(a=nested(depth - 1)) if depth else TEXT


def chain(length):
    links = {f"d{i}": {"items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(length)}
    return {"$defs": links | {f"d{length}": TEXT}, "$ref": "#/$defs/d0"}


def needing(inner):
    return of(a=inner) | {"required": ["a"]}


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        (of(a={"type": "array", "uniqueItems": True}), "#/properties/a: 'uniqueItems'"),
        *(({key: TEXT}, f"'{key}'") for key in ("not", "if", "contains", "unevaluatedItems")),
        ({"dependencies": {"a": ["b"]}}, "'dependencies'"),
        ({"propertyNames": {"maxLength": 1}}, "'propertyNames'"),
        ({"x-guidance": {"lenient": True}, "type": "string", "format": "isbn"}, "format: isbn"),
        ({"oneOf": [of(a=TEXT), of(b=TEXT)]}, "'oneOf'"),
        ({"type": "object", "minProperties": 2}, "'minProperties'"),
        ({"$ref": "other.json"}, "'$ref'"),
        ({"$ref": "#/$defs/missing"}, "/$defs/missing"),
        ({"$ref": "#"}, "'$ref'"),
        (needing({"$ref": "#"}), "'$ref'"),
        (needing({"type": "integer", "minimum": 3, "maximum": 2}), "properties/a (type, minimum"),
        (needing({"type": "string", "enum": [1]}), "properties/a (type, enum)"),
        (needing({"type": "string", "pattern": "(?=a)"}), "properties/a (type, pattern)"),
        ({"type": "text"}, "type: text"),
        ({"type": "object", "required": "a"}, "required"),
        ({"enum": [2**60 + 1]}, "'enum'"),
        ({"type": "array", "minItems": 10**9}, "'minItems'"),
        ({"type": "string", "minLength": 10**12}, "'minLength'"),
        (nested(40), "nested more than 32"),
        (chain(600), "'$ref'"),
        (of(**{f"p{i}": {} for i in range(2001)}), "'properties'"),
        ({"description": "x" * 200_000}, "too large"),
        ({"const": float("nan")}, "not valid JSON"),
        ("[" * 5000, "nested too deeply"),
        ([], "must be a JSON object"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_refusal_names_the_keyword(schema, words):
    with pytest.raises(InputError) as raised:
        grammar_for(json=schema)
    assert words in str(raised.value)
    assert len(str(raised.value)) < 500


def test_the_largest_schemas_that_are_let_in_compile():
    assert accepts(grammar_for(json=chain(499)), "[[]]")
    wide = of(**{f"p{i}": WHOLE for i in range(2000)})
    assert accepts(grammar_for(json=wide), '{"p7": 1, "p1999": 2}')
    assert accepts(grammar_for(choice=[f"w{i}" for i in range(5000)]), "w4999")
    assert accepts(grammar_for(json=nested(32)), '{"a": {}}')


@pytest.mark.parametrize(
    ("form", "good", "bad"),
    [
        ({"regex": r"^\d{2}/\w+$"}, "12/ab", "12/é"),
        ({"regex": "a\nb|[/]\\/"}, "a\nb", "a"),
        ({"regex": "a/ x /b"}, "a/ x /b", "ab"),
        ({"regex": ""}, "", "a"),
        ({"choice": ['a" | "b', "\\\n\0\x7f😀", ""]}, "\\\n\0\x7f😀", "b"),
        ({"json_object": True}, '{"a": [1, {}]}', "[]"),
    ],
)
def test_the_other_forms(form, good, bad):
    assert accepts(grammar_for(**form), good)
    assert not accepts(grammar_for(**form), bad)


@pytest.mark.parametrize("regex", ["(a", r"(a)\1", r"[^\s\S]"])
def test_a_regex_that_cannot_be_kept_to_is_refused(regex):
    with pytest.raises(InputError, match=r"regex|cannot be kept to"):
        grammar_for(regex=regex)


@pytest.mark.parametrize(
    "form", [{}, {"regex": "a", "choice": ["a"]}, {"choice": "ab"}, {"grammar": "a"}, "json"]
)
def test_sampling_params_take_exactly_one_known_form(form):
    with pytest.raises(InputError, match="structured_outputs"):
        SamplingParams(structured_outputs=form)


def test_a_model_class_and_its_schema_are_the_same_form():
    forms: list[Any] = [Dog, Dog.model_json_schema(), json.dumps(Dog.model_json_schema())]
    first, *others = (SamplingParams(structured_outputs={"json": form}) for form in forms)
    assert others == [first, first]
    assert SamplingParams(**first.model_dump(exclude_unset=True)) == first
