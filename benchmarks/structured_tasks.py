"""Twenty schemas as programs write them, each with ten prompts. None bounds a string or a list."""

import datetime
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field


class Person(BaseModel):
    name: str
    age: int
    city: str | None = None


class Event(BaseModel):
    name: str
    date: datetime.date
    participants: list[str]


class Sentiment(BaseModel):
    sentiment: Literal["positive", "neutral", "negative"]
    confidence: float = Field(ge=0, le=1)
    reason: str


class Ingredient(BaseModel):
    name: str
    amount: float
    unit: str


class Recipe(BaseModel):
    title: str
    ingredients: list[Ingredient]
    steps: list[str]


class Step(BaseModel):
    explanation: str
    output: str


class Solution(BaseModel):
    steps: list[Step]
    final_answer: str


class Item(BaseModel):
    description: str
    quantity: int = Field(ge=1)
    unit_price: float


class Order(BaseModel):
    customer: str
    items: list[Item]
    total: float
    paid: bool = False


class Summary(BaseModel):
    title: str
    summary: str = Field(description="A short paragraph")
    keywords: list[str]


class Topic(BaseModel):
    title: str
    subtopics: list["Topic"] = []


class Search(BaseModel):
    action: Literal["search"]
    query: str


class Answer(BaseModel):
    action: Literal["answer"]
    text: str


class Decision(BaseModel):
    thought: str
    next: Annotated[Search | Answer, Field(discriminator="action")]


class Quiz(BaseModel):
    question: str
    options: list[str] = Field(min_length=2)
    correct_index: int


class Ticket(BaseModel):
    subject: str
    priority: Literal["low", "medium", "high"]
    created_at: datetime.datetime
    labels: list[str] = []
    assignee: str | None


class Place(BaseModel):
    name: str
    coordinates: tuple[float, float]
    population: int


class Joke(BaseModel):
    setup: str
    punchline: str
    rating: int | None = Field(default=None, ge=1, le=10)


def _object(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties)}


_TEXT = {"type": "string"}
_TEXTS = {"type": "array", "items": _TEXT}
_ENTITY = _object(text=_TEXT, type={"enum": ["person", "place", "organisation"]})
_CONTACT = _object(
    name=_TEXT,
    email={"type": "string", "format": "email"},
    address=_object(street=_TEXT, city=_TEXT, zip={"type": "string", "pattern": r"^\d{5}$"}),
)
_DAY = _object(day={"type": "integer"}, activities=_TEXTS)

# A schema, and a prompt whose gaps are filled from each row of `_FILLINGS`.
_TASKS: dict[str, tuple[Any, str]] = {
    "person": (Person, "Extract the person: {name} is {number} years old and lives in {city}."),
    "event": (Event, "Extract the event: {name} and Bob go to a talk on {topic} on 3 May 2027."),
    "sentiment": (Sentiment, "Classify this review: 'The {dish} was {opinion}.'"),
    "recipe": (Recipe, "Give me a recipe for {dish}."),
    "solution": (Solution, "Solve 2x + {number} = 100, step by step."),
    "order": (Order, "Extract the order: {name} bought 2 {dish} at $4.50 and a tea at $2."),
    "summary": (Summary, "Summarise what is known about {topic}."),
    "outline": (Topic, "Outline an essay on {topic}."),
    "decision": (Decision, "You may search or answer. The user asks: what is new in {topic}?"),
    "quiz": (Quiz, "Write a multiple-choice question about {topic}."),
    "ticket": (Ticket, "File a ticket: {name} cannot log in, and has tried {number} times."),
    "place": (Place, "Where is {city}, and how many people live there?"),
    "joke": (Joke, "Tell me a joke about {topic}."),
    "entities": (
        _object(entities={"type": "array", "items": _ENTITY}),
        "List the named entities: {name} left Siemens and moved to {city}.",
    ),
    "contact": (_CONTACT, "Make up the contact details of {name}, who lives in {city}."),
    "pros and cons": (_object(pros=_TEXTS, cons=_TEXTS), "Should I move to {city}?"),
    "trip": (
        _object(destination=_TEXT, days={"type": "array", "items": _DAY}),
        "Plan a weekend in {city}.",
    ),
    "nutrition": (
        {"type": "object", "additionalProperties": {"type": "number"}},
        "Give the grams of each nutrient in a serving of {dish}, as JSON.",
    ),
    "list": (_TEXTS, "List some facts about {topic}."),
    "any object": ({"type": "object"}, "Describe {city} as a JSON object."),
}
_KEYS = ("name", "number", "city", "topic", "dish", "opinion")
_FILLINGS = [
    ("Anna Kowalczyk", 34, "Paris", "volcanoes", "pancakes", "wonderful"),
    ("Bjorn Lindqvist", 58, "Tokyo", "the Roman Empire", "tomato soup", "cold and late"),
    ("Carla Mendes", 22, "Nairobi", "machine learning", "fried rice", "fine, I suppose"),
    ("Dmitri Volkov", 46, "Lima", "cats", "apple pie", "the best I have had"),
    ("Emily Chen", 30, "Toronto", "climate change", "lasagne", "far too salty"),
    ("Farid Haddad", 64, "Cairo", "jazz", "hummus", "good value"),
    ("Grace Okafor", 18, "Sydney", "the Moon", "banana bread", "dry"),
    ("Hiro Tanaka", 72, "Berlin", "football", "chicken curry", "delicious"),
    ("Isabel Ruiz", 40, "Mumbai", "vaccines", "omelette", "not what I ordered"),
    ("John Smith", 26, "Chicago", "chess", "pizza", "average"),
]


def tasks() -> dict[str, tuple[dict[str, Any], list[str]]]:
    """By name, a schema and its prompts."""
    return {
        name: (
            schema if isinstance(schema, dict) else schema.model_json_schema(),
            [prompt.format(**dict(zip(_KEYS, row, strict=True))) for row in _FILLINGS],
        )
        for name, (schema, prompt) in _TASKS.items()
    }
