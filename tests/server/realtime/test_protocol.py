"""The events of a call, in the order in which OpenAI's service sends them."""

import base64
import io

import numpy as np
import pytest
import soundfile
from helpers import wait_until
from realtime_lines import (
    Partner,
    calling,
    encoded,
    kinds,
    message,
    of_type,
    said,
    silence,
    sound_in,
    speech,
    words_in,
)
from server_stages import sung
from serving import serving
from toy_stages import call_word

from omni_runtime.samples import sample_image

BUFFER, ITEM = "input_audio_buffer", "conversation.item"
HEARD = f"{ITEM}.input_audio_transcription"
COMMITTED = [f"{BUFFER}.committed", f"{ITEM}.added", f"{ITEM}.done"]
TURN = [f"{BUFFER}.speech_started", f"{BUFFER}.speech_stopped", *COMMITTED]
OPENING = ["response.output_item.added", f"{ITEM}.added"]
CLOSING = [f"{ITEM}.done", "response.output_item.done"]
SPEECH_ENDS = ["response.output_audio.done", "response.output_audio_transcript.done"]
MESSAGE_ENDS = [*SPEECH_ENDS, "response.content_part.done", *CLOSING]
SPOKEN = [
    *("response.created", *OPENING, "response.content_part.added", "deltas"),
    *(*MESSAGE_ENDS, "response.done"),
]
PCM = {"type": "audio/pcm", "rate": 24000}
WEATHER = {"type": "function", "name": "weather", "parameters": {"type": "object"}}


@pytest.fixture(scope="module")
def server(omni):
    with serving(omni) as server:
        yield server


def listening(**keys):
    return {"audio": {"input": keys}}


def last_prompt():
    return said(Partner.requests[-1])


def test_the_first_session_has_every_default(server):
    with calling(server, path="/v1/realtime?model=gpt-realtime") as line:
        session = line.session
    assert session.pop("id").startswith("sess_") and session.pop("expires_at")
    rules = {"type": "server_vad", "threshold": 0.5, "prefix_padding_ms": 300}
    rules |= {"silence_duration_ms": 500, "idle_timeout_ms": None}
    rules |= {"create_response": True, "interrupt_response": True}
    assert session == {
        **{"type": "realtime", "object": "realtime.session", "model": "omni", "instructions": ""},
        **{"output_modalities": ["audio"], "tools": [], "tool_choice": "auto"},
        **{"max_output_tokens": "inf", "truncation": "auto"},
        **dict.fromkeys(("tracing", "prompt", "include")),
        "audio": {
            "input": {"format": PCM, "turn_detection": rules}
            | dict.fromkeys(("transcription", "noise_reduction")),
            "output": {"format": PCM, "voice": "alloy", "speed": 1.0},
        },
    }


def test_an_update_keeps_what_it_leaves_out_and_a_null_clears(server):
    with calling(server) as line:
        first = line.session
        assert line.update(**first) == first
        rules = {"type": "server_vad", "threshold": 0.7}
        heard = {"transcription": {"language": "de"}, "turn_detection": rules}
        audio = {"input": heard, "output": {"voice": {"id": "Bob"}, "speed": 1.25}}
        line.update(instructions="Hi", tools=[WEATHER], max_output_tokens=9, audio=audio)
        line.update(**listening(turn_detection={"type": "server_vad", "prefix_padding_ms": 0}))
        session = line.update(model="gpt-realtime-2.1", tracing="auto")
        assert (session["instructions"], session["tools"]) == ("Hi", [WEATHER])
        assert session["audio"]["output"] == {"format": PCM, "voice": "Bob", "speed": 1.25}
        heard = session["audio"]["input"]
        assert heard["transcription"] == {"model": "whisper-1", "language": "de"}
        assert heard["turn_detection"].items() >= {"threshold": 0.7, "prefix_padding_ms": 0}.items()

        line.update(**listening(turn_detection={"type": "semantic_vad", "eagerness": None}))
        assert line.session["audio"]["input"]["turn_detection"] == {
            **{"type": "semantic_vad", "eagerness": "auto"},
            **{"create_response": True, "interrupt_response": True},
        }
        logprobs = ["item.input_audio_transcription.logprobs"]
        session = line.update(include=logprobs, **listening(turn_detection=None))
        assert (session["include"], session["audio"]["input"]["turn_detection"]) == (logprobs, None)
        heard = {"transcription": None, "turn_detection": {}}
        cleared = {"instructions": "", "tools": [], "max_output_tokens": None, "tracing": None}
        cleared["include"] = None
        assert line.update(**cleared, audio={"input": heard, "output": None}) == first


@pytest.mark.parametrize("detection", ["server_vad", "semantic_vad"])
def test_a_spoken_turn(server, detection):
    session = listening(
        transcription={"model": "gpt-4o-transcribe"}, turn_detection={"type": detection}
    )
    with calling(server, session) as line:
        line.append(silence(1), speech(), silence(1))
        events = line.until()
    heard = [event for event in events if event["type"].startswith(HEARD)]
    assert kinds([event for event in events if event not in heard]) == TURN + SPOKEN
    started, stopped, committed, added = events[:4]
    user_id = added["item"]["id"]
    assert {e["item_id"] for e in [started, stopped, committed, *heard]} == {user_id}
    assert added["item"]["content"] == [{"type": "input_audio", "transcript": None}]
    assert 650 <= started["audio_start_ms"] <= 900
    assert 250 <= stopped["audio_end_ms"] - 1000 - len(speech()) / 24 <= 650

    words = heard[-1]["transcript"]
    assert words.startswith("Second 0. Second 1.") and heard[0]["delta"] == words
    assert words_in(events) == f"{words} " == of_type(events, "transcript.done")[0]["transcript"]
    assert sound_in(events) == sung(words).tobytes()
    assert [e["previous_item_id"] for e in of_type(events, f"{ITEM}.added")] == [None, user_id]
    response = events[-1]["response"]
    assert (response["status"], response["status_details"]) == ("completed", None)
    assert response["output"] == [of_type(events, "output_item.done")[0]["item"]]
    assert response["output"][0]["content"] == [{"type": "output_audio", "transcript": f"{words} "}]
    assert response["usage"]["output_tokens"] == len(words.split())
    *parts, total = response["delay_ms"].values()
    assert sum(parts) == pytest.approx(total, abs=1)
    metrics = server.http.get("/metrics").text
    for part in ("pause", "hearing", "thinker", "speech", "turn", "total"):
        assert f'omni_call_delay_seconds_count{{model_name="omni",part="{part}"}}' in metrics


def test_a_low_delay_gives_each_phrase_while_the_caller_goes_on(server):
    with calling(server, listening(transcription={"delay": "low"})) as line:
        line.append(speech(), silence(0.35))
        started, first = line.until(f"{HEARD}.delta")
        line.append(speech(), silence(1))
        events = line.until()
    assert first["item_id"] == started["item_id"]
    deltas = [first["delta"], *(event["delta"] for event in of_type(events, f"{HEARD}.delta"))]
    assert len(deltas) == 2
    assert "".join(deltas) == of_type(events, f"{HEARD}.completed")[0]["transcript"]
    (stopped,) = of_type(events, "speech_stopped")
    assert stopped["speech_end_ms"] == pytest.approx(2 * len(speech()) / 24 + 350, abs=200)


def test_push_to_talk_waits_to_be_asked(server):
    with calling(server, listening(turn_detection=None)) as line:
        line.append(speech(), speech())
        line.send(f"{BUFFER}.clear")
        line.expect(f"{BUFFER}.cleared")
        line.append(speech()[:36000], piece_bytes=999)
        line.send(f"{BUFFER}.commit")
        events = line.until(f"{ITEM}.done")
        assert kinds(events) == COMMITTED
        line.update(instructions="")  # Nothing else has come.
        line.send("response.create")
        assert kinds(reply := line.until()) == SPOKEN
        assert words_in(reply) == "Second 0. Second 1. "
        (part,) = line.retrieve(events[0]["item_id"])["content"]
    assert part["transcript"] == "Second 0. Second 1."
    kept = np.frombuffer(base64.b64decode(part["audio"]), "<i2")
    assert np.corrcoef(kept[:35000], speech()[:35000])[0, 1] > 0.97


def test_speech_stops_a_reply_and_only_what_was_played_is_remembered(server):
    with calling(server) as line:
        events = line.ask("onetwo threee fourrr hold", until="output_audio.delta")
        while len(sound_in(events)) < 2 * 18000:
            events.append(line.next())
        line.append(speech())
        cut = line.until()
        assert kinds(cut) == [f"{BUFFER}.speech_started", *MESSAGE_ENDS, "response.done"]
        response = cut[-1]["response"]
        assert response["status_details"] == {"type": "cancelled", "reason": "turn_detected"}
        (item,) = response["output"]
        assert item["status"] == "incomplete"

        line.send(f"{ITEM}.truncate", item_id=item["id"], content_index=0, audio_end_ms=600)
        assert line.expect(f"{ITEM}.truncated")["audio_end_ms"] == 600
        (part,) = line.retrieve(item["id"])["content"]
        assert part["transcript"] == "onetwo threee"
        assert base64.b64decode(part["audio"]) == sound_in(events)[: 600 * 48]
        line.append(silence(1))
        line.until()
    assert last_prompt()[1] == ("assistant", "onetwo threee")


def test_without_interrupt_response_speech_stops_nothing(server):
    rules = {"type": "server_vad", "interrupt_response": False, "create_response": False}
    with calling(server, listening(turn_detection=rules)) as line:
        line.ask("one hold", until="output_audio.delta")
        line.append(speech(), silence(1))
        assert kinds(line.until(f"{ITEM}.done")) == TURN
        line.send("response.cancel")
        assert kinds(events := line.until()) == [*MESSAGE_ENDS, "response.done"]
        assert events[-1]["response"]["status_details"]["reason"] == "client_cancelled"
        line.update(instructions="")


@pytest.mark.parametrize(("speed", "played_ms"), [(0.5, 1200), (1.5, 400)])
def test_truncation_counts_in_the_speed_of_the_speech(server, speed, played_ms):
    with calling(server, {"audio": {"output": {"speed": speed}}}) as line:
        events = line.ask("onetwo threee fourrr fivvve")
        assert len(sound_in(events)) / 48 == pytest.approx(1000 / speed, rel=0.1)
        line.update(audio={"output": {"speed": 1}})
        place = {"item_id": events[-1]["response"]["output"][0]["id"], "content_index": 0}
        line.send(f"{ITEM}.truncate", **place, audio_end_ms=99_000)
        assert line.expect(f"{ITEM}.truncated")["audio_end_ms"] == int(1000 / speed)
        line.send(f"{ITEM}.truncate", **place, audio_end_ms=played_ms)
        assert line.expect(f"{ITEM}.truncated")["audio_end_ms"] == played_ms
        assert line.retrieve(place["item_id"])["content"][0]["transcript"] == "onetwo threee"


def test_an_idle_caller_is_asked_after_the_reply_has_played(server):
    rules = {"type": "server_vad", "idle_timeout_ms": 1000}
    with calling(server, listening(turn_detection=rules)) as line:
        line.ask("twelveletter")
        line.append(silence(2))
        events = line.until()
    assert kinds(events) == [f"{BUFFER}.timeout_triggered", *COMMITTED, *SPOKEN]
    assert events[0]["audio_start_ms"] == 500 and 1500 <= events[0]["audio_end_ms"] < 1540


def test_a_tool_is_called_after_the_words_before_it(server):
    with calling(server, {"tools": [WEATHER]}) as line:
        events = line.ask(call_word("weather", city="Oslo"))
        arguments = ["deltas", "response.function_call_arguments.done"]
        assert kinds(events) == [
            "response.created",
            *OPENING,
            *arguments,
            *CLOSING,
            "response.done",
        ]
        assert events[2]["item"]["arguments"] == "" and events[2]["item"]["name"] == "weather"
        (call,) = events[-1]["response"]["output"]
        assert call["arguments"] == events[3]["delta"] == '{"city":"Oslo"}'
        assert call["status"] == events[-1]["response"]["status"] == "completed"
        line.add({"type": "function_call_output", "call_id": call["call_id"], "output": "Rain"})
        line.send("response.create")
        assert words_in(line.until()) == "Rain "
        assert [role for role, _ in last_prompt()] == ["user", "assistant", "tool"]

        events = line.ask(f"One moment. {call_word('weather')}")
    closing = [*MESSAGE_ENDS, *arguments, *CLOSING, "response.done"]
    assert kinds(events)[-len(closing) :] == closing
    done = of_type(events, "output_item.done")
    assert [(e["output_index"], e["item"]["type"]) for e in done] == [
        (0, "message"),
        (1, "function_call"),
    ]


def test_a_responses_options_hold_for_it_alone(server):
    with calling(server, {"instructions": "Be kind"}) as line:
        options = {"instructions": "say hi there", "output_modalities": ["text"]}
        options |= {"max_output_tokens": 7, "metadata": {"client_event_id": "a"}}
        events = line.ask("one", **options)
        middle = ["deltas", "response.output_text.done", "response.content_part.done"]
        assert kinds(events) == [*SPOKEN[:4], *middle, *CLOSING, "response.done"]
        assert of_type(events, "content_part.done")[0]["part"] == {
            "type": "text",
            "text": "hi there ",
        }
        assert events[0]["response"]["metadata"] == {"client_event_id": "a"}
        assert Partner.requests[-1].sampling.max_tokens == 7
        assert kinds(line.ask("two")) == SPOKEN
    assert [words for _, words in last_prompt()] == ["Be kind", "one", "hi there ", "two"]


def test_an_aside_runs_beside_the_reply_and_adds_nothing(server):
    def delays():
        return [each for each in server.http.get("/metrics").text.split("\n") if "delay" in each]

    with calling(server) as line:
        first = line.add(message("first"))["item"]["id"]
        line.ask("main hold", until="output_audio.delta")
        context = [{"type": "item_reference", "id": first}, message("aside")]
        options = {"conversation": "none", "output_modalities": ["text"], "input": context}
        delays_before = delays()
        line.send("response.create", response=options)
        events = line.until()
        assert last_prompt() == [("user", "first aside")] and delays() == delays_before
        assert not any(event["type"].startswith(ITEM) for event in events)
        assert events[-1]["response"]["conversation_id"] is None
        line.send(
            "response.create", response={"conversation": "none", "instructions": "say a hold"}
        )
        aside = line.until("output_audio.delta")[0]["response"]["id"]
        line.send("response.cancel", response_id=aside)
        assert line.until()[-1]["response"]["id"] == aside
        line.send("response.cancel")
        line.until()
        line.ask("last", instructions="say bye")
    assert "aside" not in str(last_prompt())


def test_items_go_where_the_client_puts_them(server):
    with calling(server) as line:
        assert line.add(message("b", id="b", role="assistant"))["previous_item_id"] is None
        assert line.add(message("d", id="d"))["previous_item_id"] == "b"
        assert line.add(message("a", id="a"), previous_item_id="root")["previous_item_id"] is None
        assert line.add(message("c", id="c"), previous_item_id="b")["previous_item_id"] == "b"
        line.send(f"{ITEM}.delete", item_id="d")
        assert line.expect(f"{ITEM}.deleted")["item_id"] == "d"
        clip = {"type": "input_audio", "audio": encoded(speech()[:12000])}
        part = line.add(message(clip))["item"]["content"]
        assert part == [{"type": "input_audio", "transcript": "Second 0."}]
        line.send("response.create")
        line.until()
    assert last_prompt() == [("user", "a"), ("assistant", "b"), ("user", "c Second 0.")]


def test_images_start_no_reply_and_only_the_last_are_kept(server):
    sample_image().resize((32, 24)).save(file := io.BytesIO(), "JPEG")
    image = {
        "type": "input_image",
        "image_url": f"data:image/jpeg;base64,{encoded(file.getvalue())}",
    }
    with calling(server) as line:
        for _ in range(9):
            shown = line.add(message(image))["item"]["content"]
        assert shown == [{"type": "input_image", "detail": "auto"}]
        line.ask("what")
    assert last_prompt() == [("user", "<> <> <> <> what")]


@pytest.mark.parametrize(("name", "subtype"), [("audio/pcmu", "ULAW"), ("audio/pcma", "ALAW")])
def test_a_telephone_call(server, name, subtype):
    raw, formats = {"subtype": subtype, "format": "RAW"}, {"format": {"type": name}}
    sound = np.concatenate([silence(1, 8000), speech(8000), silence(1, 8000)])
    soundfile.write(file := io.BytesIO(), sound, 8000, **raw)
    with calling(server, {"audio": {"input": formats, "output": formats}}) as line:
        assert line.session["audio"]["output"]["format"] == {"type": name}
        line.append(file.getvalue(), piece_bytes=160)
        events = line.until()
    assert kinds(events) == TURN + SPOKEN and 650 <= events[0]["audio_start_ms"] <= 900
    reply, _ = soundfile.read(io.BytesIO(sound_in(events)), samplerate=8000, channels=1, **raw)
    expected = sung(words_in(events))[::3] / 2**15
    assert len(reply) == len(expected)
    assert np.corrcoef(reply[24:], expected[:-24])[0, 1] > 0.999


def test_a_transcription_session_never_replies(server):
    with calling(server, path="/v1/realtime?intent=transcription") as line:
        assert line.session["type"] == "transcription" and "output" not in line.session["audio"]
        line.update(**listening(transcription={"model": "gpt-4o-transcribe", "language": "de"}))
        line.append(speech(), silence(1))
        events = line.until(f"{HEARD}.completed")
        assert kinds(events) == [*TURN, "deltas", f"{HEARD}.completed"]
        assert 2 < events[-1]["usage"]["seconds"] < 4
        line.send("response.create")
        assert line.expect("error")["error"]["code"] == "invalid_value"


def test_a_transcription_model_that_finds_no_turns_leaves_them_to_the_client(server):
    heard = {"transcription": {"model": "gpt-live-transcribe"}}
    with calling(server, listening(**heard), path="/v1/realtime?intent=transcription") as line:
        line.append(speech(), silence(1))
        line.send(f"{BUFFER}.commit")
        events = line.until(f"{HEARD}.completed")
        assert kinds(events) == [*COMMITTED, "deltas", f"{HEARD}.completed"]
        asked = line.update(**listening(**heard, turn_detection={"type": "server_vad"}))
        assert asked["audio"]["input"]["turn_detection"]
    with calling(server, listening(**heard)) as line:
        assert line.session["audio"]["input"]["turn_detection"]


def test_a_turn_that_cannot_be_heard_is_reported_and_the_call_goes_on(server, monkeypatch):
    monkeypatch.setattr("toy_ears.Ears.recognise", lambda *_: 1 / 0)
    with calling(server, listening(transcription={})) as line:
        line.append(speech(), silence(1))
        failed = line.until(f"{HEARD}.failed")[-1]
        assert failed["error"]["type"] == "server_error" and "division" not in str(failed)
        assert words_in(line.ask("still here")) == "still here "


def test_a_reply_that_fails_or_is_cut_says_so(server, caplog):
    with calling(server) as line:
        details = line.ask("raise /secret/path")[-1]["response"]["status_details"]
        assert (details["type"], details["error"]["code"]) == ("failed", "stage_failed")
        request_id = line.socket.response.headers["x-request-id"]
        assert request_id in details["error"]["message"] and "secret" not in str(details)
        wait_until(lambda: request_id in caplog.text and "/secret/path" in caplog.text)
        response = line.ask("one cut-short", instructions="say one cut-short")[-1]["response"]
    assert response["status_details"] == {"type": "incomplete", "reason": "max_output_tokens"}
    assert response["output"][0]["status"] == "incomplete"


def updating(**changes):
    return "session.update", {"session": {"type": "realtime", **changes}}


def creating(item, **fields):
    return f"{ITEM}.create", {"item": item, **fields}


def truncating(item_id, content_index=0, audio_end_ms=0):
    place = {"item_id": item_id, "content_index": content_index}
    return f"{ITEM}.truncate", place | {"audio_end_ms": audio_end_ms}


def picture(url):
    return creating(message({"type": "input_image", "image_url": url}))


REFUSALS = [
    (("response.cancel", {}), "response_cancel_not_active", None),
    ((f"{BUFFER}.commit", {}), "input_audio_buffer_commit_empty", None),
    (creating(message("x", id="mine")), "item_create_duplicate_item_id", None),
    (creating(message("x"), previous_item_id="no"), "item_create_invalid_previous_item_id", None),
    ((f"{ITEM}.retrieve", {"item_id": "no"}), "item_retrieve_invalid_item_id", None),
    ((f"{ITEM}.delete", {"item_id": "no"}), "item_delete_invalid_item_id", None),
    (truncating("no"), "item_truncate_invalid_item_id", None),
    (truncating("mine"), "unsupported_content_type", None),
    (truncating("mine", content_index=1), "invalid_value", "content_index"),
    (truncating("mine", audio_end_ms=-1), "invalid_value", "audio_end_ms"),
    (
        creating({"type": "function_call_output", "call_id": "no", "output": ""}),
        *("invalid_tool_call_id", None),
    ),
    (("response.make", {}), "invalid_value", "type"),
    ((None, {}), "missing_required_parameter", "type"),
    ((f"{BUFFER}.append", {}), "missing_required_parameter", "audio"),
    ((f"{BUFFER}.append", {"audio": "?"}), "invalid_value", None),
    (("session.update", {"session": {}}), "missing_required_parameter", "session.type"),
    (updating(type="transcription"), "invalid_value", "session.type"),
    (updating(temperature=1), "unknown_parameter", "session.temperature"),
    (updating(output_modalities=["text", "audio"]), "invalid_value", "session.output_modalities"),
    (updating(max_output_tokens=0), "invalid_value", "session.max_output_tokens"),
    (updating(audio=[]), "invalid_value", "session.audio"),
    (updating(audio={"output": {"speed": 2}}), "invalid_value", "session.audio.output.speed"),
    (updating(audio={"output": {"voice": "/etc/passwd"}}), "voice_not_found", "voice"),
    (
        updating(**listening(format=PCM | {"rate": 16000})),
        "invalid_value",
        "session.audio.input.format",
    ),
    (
        updating(**listening(turn_detection={"type": "server_vad", "threshold": 2})),
        *("invalid_value", "session.audio.input.turn_detection.threshold"),
    ),
    (updating(tools=[{"type": "function"}]), "missing_required_parameter", "session.tools[0].name"),
    (updating(tools=[WEATHER, WEATHER]), "invalid_value", None),
    (updating(instructions="a" * 1_000_001), "invalid_value", "session"),
    (updating(prompt={"id": "a"}), "unsupported_parameter", "prompt"),
    (updating(model="llama"), "model_not_found", "model"),
    (creating({"role": "user"}), "missing_required_parameter", "item.type"),
    (creating(message("x", id="root")), "invalid_value", "item.id"),
    (
        creating(message({"type": "input_text"})),
        "missing_required_parameter",
        "item.content[0].text",
    ),
    (picture("data:image/png;base64,AAAA"), "invalid_value", None),
    (("response.create", {"response": {"voice": "ash"}}), "unknown_parameter", "response.voice"),
    (
        ("response.create", {"response": {"input": [{"type": "item_reference", "id": "no"}]}}),
        *("invalid_value", None),
    ),
]


def test_a_refused_event_changes_nothing_and_leaves_the_call_open(server):
    with calling(server) as line:
        first = line.session
        line.add(message("fine", id="mine"))
        for (kind, fields), code, param in REFUSALS:
            error = line.refusal(kind, **fields)
            assert (error["code"], error["param"]) == (code, param), error
        for frame in ("{", "[]", '{"type": "\\ud800"}', b"{}"):
            line.socket.send(frame)
            assert line.expect("error")["error"]["code"] in ("invalid_json", "invalid_value")
        assert line.refusal("response.cancel")["message"].startswith("Cancellation failed")
        assert line.update() == first
        line.send("response.create")
        assert words_in(line.until()) == "fine "


def test_one_reply_at_a_time_and_one_voice_in_a_call(server):
    with calling(server, {"audio": {"output": {"voice": "Bob"}}}) as line:
        line.ask("one hold", until="output_audio.delta")
        assert Partner.requests[-1].voice == "Bob"
        assert line.refusal("response.create")["code"] == "conversation_already_has_active_response"
        kind, fields = updating(audio={"output": {"voice": "Ann"}})
        assert line.refusal(kind, **fields)["code"] == "cannot_update_voice"
        line.update(audio={"output": {"voice": "Bob"}})


def test_openais_own_client_holds_a_call(server):
    with server.client.realtime.connect(model="gpt-realtime") as connection:
        connection.conversation.item.create(item=message("hello there"))
        connection.response.create()
        done = next(event for event in connection if event.type == "response.done")
    assert done.response.output[0].content[0].transcript == "hello there "
