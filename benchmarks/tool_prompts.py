"""The prompts of tool_choice.py. They and their answers are model-labelled.

A case is a prompt, the function that it needs or None, and what is right: the arguments, or a
pattern that a reply in words matches. A string argument is right if it holds the given one.
"""

from typing import Any

Case = tuple[str, str | None, Any]


def function(name: str, description: str, /, **kinds: str | list[str]) -> dict[str, Any]:
    properties = {
        key: {"type": kind} if isinstance(kind, str) else {"type": "string", "enum": kind}
        for key, kind in kinds.items()
    }
    parameters = {"type": "object", "properties": properties, "required": list(kinds)}
    return {"type": "function", "name": name, "description": description, "parameters": parameters}


HOME = [
    function("get_weather", "Get the current weather in a city.", city="string"),
    function("set_timer", "Start a countdown timer.", minutes="integer"),
    function("switch_light", "Turn a room's light on or off.", room="string", state=["on", "off"]),
    function("play_music", "Play a song or an artist.", query="string"),
    function("get_time", "Get the current time."),
]
HOME_CASES: list[Case] = [
    ("What's the weather in Paris?", "get_weather", {"city": "paris"}),
    ("Do I need an umbrella in Dublin today?", "get_weather", {"city": "dublin"}),
    ("How cold is it in Helsinki?", "get_weather", {"city": "helsinki"}),
    ("Set a timer for 10 minutes.", "set_timer", {"minutes": 10}),
    ("Remind me in 25 minutes.", "set_timer", {"minutes": 25}),
    ("I need a three minute timer for my tea.", "set_timer", {"minutes": 3}),
    ("Turn on the kitchen light.", "switch_light", {"room": "kitchen", "state": "on"}),
    ("Switch off the light in the bedroom.", "switch_light", {"room": "bedroom", "state": "off"}),
    ("Lights off in the garage, please.", "switch_light", {"room": "garage", "state": "off"}),
    ("Play something by Nina Simone.", "play_music", {"query": "nina simone"}),
    ("I want to hear Bohemian Rhapsody.", "play_music", {"query": "bohemian rhapsody"}),
    ("Put on some jazz.", "play_music", {"query": "jazz"}),
    ("What time is it?", "get_time", {}),
    ("Could you tell me the time?", "get_time", {}),
    ("Good morning!", None, "morning|hello|help"),
    ("What is the capital of Japan?", None, "tokyo"),
    ("Who wrote Romeo and Juliet?", None, "shakespeare"),
    ("Tell me a joke.", None, r"\?"),
    ("Why is the sky blue?", None, "scatter"),
    ("How many legs does a spider have?", None, "8|eight"),
    ("What is the speed of light?", None, "299|300|186"),
    ("Which instrument has black and white keys?", None, "piano"),
    ("How do clouds form?", None, "vapou?r|condens"),
    ("Thanks a lot, that was great.", None, "welcome|glad|pleasure"),
    ("I feel a bit tired today.", None, "rest|sleep|tired|sorry"),
    ("What should I cook with rice and eggs?", None, "rice"),
    ("Write two lines about autumn.", None, "autumn|leaves|fall"),
    ("What language is spoken in Brazil?", None, "portuguese"),
]

OFFICE = [
    function("send_email", "Send an email.", to="string", subject="string"),
    function("search_web", "Search the web for recent information.", query="string"),
    function("create_event", "Add an event to the calendar.", title="string", day="string"),
    function("convert_currency", "Convert money.", amount="number", source="string", to="string"),
]
OFFICE_CASES: list[Case] = [
    ("Email sam@example.com about the budget.", "send_email", {"to": "sam@", "subject": "budget"}),
    (
        "Send Priya an email with the subject Lunch.",
        "send_email",
        {"to": "priya", "subject": "lunch"},
    ),
    ("Write to hr@example.com about my leave.", "send_email", {"to": "hr@", "subject": "leave"}),
    ("Search the web for cheap flights to Rome.", "search_web", {"query": "rome"}),
    ("Look up the latest election results.", "search_web", {"query": "election"}),
    ("Find reviews of electric bikes online.", "search_web", {"query": "bike"}),
    (
        "Put the dentist in my calendar on Monday.",
        "create_event",
        {"title": "dentist", "day": "mon"},
    ),
    ("Schedule a team meeting for Friday.", "create_event", {"title": "meeting", "day": "fri"}),
    ("Add yoga on Sunday to my calendar.", "create_event", {"title": "yoga", "day": "sun"}),
    ("Convert 50 USD to EUR.", "convert_currency", {"amount": 50, "source": "usd", "to": "eur"}),
    (
        "How much is 200 GBP in JPY?",
        "convert_currency",
        {"amount": 200, "source": "gbp", "to": "jpy"},
    ),
    ("Hey, who are you?", None, "assistant|ai|model"),
    ("What does CPU stand for?", None, "central processing"),
    ("How many months are in a year?", None, "12|twelve"),
    ("What makes a good email?", None, "clear|concise|subject"),
    ("What is the currency of Mexico?", None, "peso"),
    ("Give me a synonym for happy.", None, "joy|cheer|content|glad|elated"),
    ("Explain photosynthesis in one sentence.", None, "light"),
    ("How can I focus better at work?", None, "break|distract|focus"),
    ("What is the tallest mountain on Earth?", None, "everest"),
    ("Never mind, see you tomorrow.", None, "bye|see you|tomorrow|day|welcome|problem"),
    ("What color do blue and yellow make?", None, "green"),
]

SETS = [(HOME, HOME_CASES), (OFFICE, OFFICE_CASES)]
