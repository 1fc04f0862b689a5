"""The one task that every client is given."""

from typing import Literal

from pydantic import BaseModel

QUESTION = "Get the weather in Paris."
DEGREES = "23"
FORECAST = f"The temperature in Paris is {DEGREES} degrees."
CAPITAL = "What is the capital of France?"
WORDS = "Good morning to you."


class Capital(BaseModel):
    """A country's capital."""

    city: Literal["Berlin", "Paris", "Rome"]
    is_in_europe: bool


def get_weather(city: str) -> str:
    """Get the weather in a city."""
    return FORECAST


CITY = {"city": {"type": "string"}}
FUNCTION = {
    "name": "get_weather",
    "description": get_weather.__doc__,
    "parameters": {"type": "object", "properties": CITY, "required": ["city"]},
}
