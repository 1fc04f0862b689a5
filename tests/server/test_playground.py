"""The playground's typed chat."""

import base64
import io
import json
import re
from itertools import pairwise

import numpy as np
import pytest
import soundfile
from browsing import (
    HAND_OVER,
    MARKUP,
    Echo,
    ask,
    attach,
    await_replies,
    echo_engine,
    heard,
    said_to_the_model,
    until,
)
from client_calls import clip, picture
from helpers import chat, live_counts, wait_until
from media_files import muxed, saved, sweep
from playwright.sync_api import expect
from server_stages import hearing_engine, parrot_engine
from serving import serving
from toy_ears import Ears
from toy_stages import expected_audio

from omni_runtime import AsyncOmni
from omni_runtime.samples import sample_image

COUNT_KEPT_FILES = """async () => {
  const result = (asked) => new Promise((done) => (asked.onsuccess = () => done(asked.result)));
  const database = await result(indexedDB.open("omni-runtime-playground"));
  return result(database.transaction("files").objectStore("files").count());
}"""


def test_a_picture_gets_the_engines_text_and_speech(visit, tiny_vlm, tiny_voice, tmp_path):
    sample_image().save(tmp_path / "house.png")
    options = {"executor": "inline", "voice": tiny_voice, "stage_0_devices": "cpu"}
    with AsyncOmni(tiny_vlm, **options) as omni, serving(omni) as server:
        page = visit(server)
        expect(page.locator(".stage b")).to_have_text(["hearing", "thinker", "talker", "token2wav"])
        expect(page.locator("#voice option")).to_have_text(["tiny"])
        page.locator("#files").set_input_files(tmp_path / "house.png")
        page.get_by_label("Max tokens").fill("30")
        ask(page, "What is this?")
        await_replies(page, 1)

        encoded = base64.b64encode((tmp_path / "house.png").read_bytes()).decode()
        image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded}"}}
        completion = server.client.chat.completions.create(
            model="omni",
            messages=chat(image, "What is this?")["messages"],
            modalities=["text", "audio"],
            audio={"voice": "alloy", "format": "wav"},
            max_tokens=30,
        )
    expected = completion.choices[0].message
    speech, _ = soundfile.read(io.BytesIO(base64.b64decode(expected.audio.data)))
    assert expected.content.strip()
    assert page.locator(".reply .text").text_content().strip() == expected.content.strip()
    assert speech.any()
    np.testing.assert_allclose(heard(page)[1], speech, atol=1e-4)
    expect(page.locator("[data-name='First audio'] b")).to_contain_text("s")
    assert page.locator(".user img").evaluate("image => image.naturalWidth") == 512


def test_a_reply_that_was_cut_says_why(visit):
    with parrot_engine() as omni, serving(omni) as server:
        page = visit(server)
        for count, (text, why) in enumerate(
            [("a loop", "repeating"), ("enough", "speech was cut")], 1
        ):
            ask(page, text)
            await_replies(page, count)
            expect(page.locator(".reply .figures").last).to_contain_text(why)


def test_speech_has_no_seams_and_can_be_heard_again(visit, echo):
    page, words = visit(echo), "streams without seams"
    ask(page, words)
    again = page.get_by_label("The spoken reply")
    expect(again).to_be_attached()  # Only once the last piece has been played.
    pieces, samples = heard(page)
    np.testing.assert_allclose(samples, expected_audio(words), atol=1e-4)
    assert len(pieces) == 3
    for before, piece in pairwise(pieces):
        end = before["at"] + len(before["samples"])
        assert piece["at"] == pytest.approx(end, abs=1e-3) or piece["now"] >= end - 1
    until(page, "document.querySelector('.reply audio').duration > 0")
    assert again.evaluate("audio => audio.duration") == pytest.approx(len(samples) / 24000, 1e-3)


def test_text_and_speech_arrive_in_vllm_omnis_style_too(visit, echo):
    with serving(echo.omni, response_style="vllm-omni") as server:
        page = visit(server)
        ask(page, "two words")
        await_replies(page, 1)
    assert page.locator(".reply .text").text_content() == "two words "
    np.testing.assert_allclose(heard(page)[1], expected_audio("two words"), atol=1e-4)


def test_stop_silences_the_page_and_frees_the_stages(visit, echo):
    page = visit(echo)
    ask(page, "forever")
    expect(page.locator(".stage .state").first).to_have_text("1 running")
    until(page, "scheduled.length > 3")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("[data-name=Stopped]")).to_be_visible()
    assert page.evaluate("scheduled.every(piece => piece.stopped || piece.ended)")
    wait_until(lambda: live_counts(echo.http.get("/status").json()) == [0, 0, 0])
    expect(page.locator(".stage .state")).to_have_text(["idle"] * 3)

    said = page.locator(".reply .text").text_content().strip()
    ask(page, "next")
    await_replies(page, 2)
    assert said_to_the_model() == [("user", "forever"), ("assistant", said), ("user", "next")]
    page.get_by_role("button", name="New chat").click()
    await_replies(page, 0)
    ask(page, "again")
    await_replies(page, 1)
    assert len(Echo.prompt.messages) == 1


def test_each_stage_says_which_of_its_replicas_are_down(visit, echo):
    real = echo.http.get("/status").json()
    first, (replica,) = real["stages"][0], real["stages"][0]["replicas"]
    cases = {
        "restarting": [{"state": "restarting", "restarts": 2}],
        "1 of 2 restarting": [{"state": "restarting"}, {"running": 1}],
        "1 of 3 failed": [{"state": "restarting"}, {"state": "failed"}, {}],
        "3 waiting": [{"waiting": 3}],
        "3 running, 1 waiting": [{"running": 1}, {"running": 2, "waiting": 1}],
    }
    idle = replica | {"running": 0, "waiting": 0}
    stages = [first | {"replicas": [idle | own for own in case]} for case in cases.values()]
    page = visit(echo)
    page.route("**/status", lambda route: route.fulfill(json=real | {"stages": stages}))
    ask(page, "hi")
    expect(page.locator(".stage .state")).to_have_text(list(cases))
    expect(page.locator(".stage .note").first).to_have_text("cpu · restarting · 2 restarts")


def test_a_server_that_is_gone_or_hung_is_reported_until_it_is_back(visit, echo):
    page = visit(echo)
    page.route("**/v1/**", lambda route: route.abort())
    ask(page, "hello")
    for place in (page.locator("#model"), page.get_by_role("alert")):
        expect(place).to_have_text("The server cannot be reached.")
    expect(page.locator(".stage")).to_have_count(0)

    card = echo.http.get("/v1/models").json()["data"][0]
    other = {"data": [card | {"id": "another", "output_modalities": ["text"]}]}
    page.route("**/v1/models", lambda route: route.fulfill(json=other))
    expect(page.locator("#model")).to_have_text("another")
    expect(page.get_by_role("alert")).to_be_hidden()
    expect(page.get_by_label("Speak the replies")).not_to_be_checked()
    expect(page.get_by_label("Message")).to_have_value("hello")

    page.route("**/status", lambda route: None)
    page.evaluate("() => { AbortSignal.timeout = AbortSignal.timeout.bind(AbortSignal, 500) }")
    expect(page.locator("#model")).to_have_text("The server does not answer.")
    page.unroute_all(behavior="ignoreErrors")
    expect(page.locator("#model")).to_have_text("omni")
    expect(page.get_by_label("Speak the replies")).to_be_checked()


def test_markup_stays_text_and_a_refused_turn_can_be_mended(visit, echo):
    page = visit(echo)
    page.get_by_label("Speak the replies").uncheck()
    alert = page.get_by_role("alert")
    ask(page, "refuse")
    expect(alert).to_contain_text(f"no {MARKUP}")
    expect(page.get_by_label("Message")).to_have_value("refuse")

    page.evaluate(HAND_OVER, ["drop", MARKUP, "text/plain"])
    expect(alert).to_contain_text(f"{MARKUP} is not a picture")
    page.evaluate(HAND_OVER, ["paste", f"$& {MARKUP}", "image/png"])
    ask(page, MARKUP)
    expect(alert).to_contain_text(f"$& {MARKUP}: ")
    page.get_by_role("button", name="Send").click()
    await_replies(page, 1)
    expect(page.locator("#log .text")).to_have_text([MARKUP, MARKUP])
    assert page.locator("#log .text *").count() == 0
    assert len(Echo.prompt.messages) == 1

    ask(page, "half break-step")
    expect(alert).to_contain_text("stage 'writer' failed")
    expect(page.locator(".reply .text").last).to_have_text("half")
    assert page.evaluate("scheduled.length") == 0


def test_what_was_heard_stands_under_its_own_recording(visit, monkeypatch):
    words = {100: [MARKUP], 200: ["Second."], 300: []}
    monkeypatch.setattr(Ears, "recognise", lambda _, samples, __: words[len(samples)])
    with hearing_engine() as omni, serving(omni) as server:
        page = visit(server)
        expect(page.locator(".stage .state").first).to_have_text("not loaded")
        page.locator("#speak").uncheck()
        for turn, lengths in enumerate([[100], [], [200, 300]], 1):
            attach(page, *(("a.wav", clip(length)) for length in lengths))
            ask(page, "Well?")
            await_replies(page, turn)
        shown = [
            turn.locator(".heard li").all_inner_texts() for turn in page.locator(".user").all()
        ]
        assert shown == [[f"“{MARKUP}”"], [], ["“Second.”", "No words were heard."]]


def let_it_record(page):
    until(page, "window.recordedBytes > 0")  # On a busy machine, the encoder starts late.
    sign = page.locator(".recording:visible")
    expect(sign).to_have_text(re.compile(r"Recording 0:(?!00)"))
    wait_until(lambda: sign.locator("meter").evaluate("meter => meter.value > 0"))


def test_recordings_reach_the_model_and_the_devices_are_released(visit, echo):
    page = visit(echo)
    attached = page.locator("#attachments li")
    for count, button in enumerate(("Take photo", "Record video"), 1):
        page.get_by_label("Use the camera").click()
        until(page, "document.querySelector('#viewfinder').currentTime > 0")
        page.get_by_role("button", name=button).click()
        if button == "Record video":
            let_it_record(page)
            page.get_by_role("button", name="Finish video").click()
        expect(attached).to_have_count(count)
    page.get_by_label("Record sound").click()
    expect(page.get_by_label("Record sound")).to_have_attribute("aria-pressed", "true")
    let_it_record(page)
    page.get_by_role("button", name="Send").click()  # This ends the recording too.
    await_replies(page, 1)
    assert {kind: len(items) for kind, items in Echo.prompt.media.items()} == {
        "image": 1,
        "video": 1,
        "audio": 1,
    }
    assert Echo.prompt.media["video"][0].audio is not None
    expect(page.locator(".recording:visible")).to_have_count(0)
    assert set(page.evaluate("tracks.map(track => track.readyState)")) == {"ended"}


def test_it_asks_for_the_key_and_fits_a_phone_and_a_text_pipeline(visit):
    with (
        echo_engine(output_modalities=["text"]) as omni,
        serving(omni, api_key=["right"]) as server,
    ):
        page = visit(server)
        page.set_viewport_size({"width": 320, "height": 560})
        page.get_by_role("button", name="Cancel").click()
        expect(page.locator("#model")).to_have_text("This server needs an API key.")
        page.get_by_role("button", name="API key").click()
        for key, note in (("wrong", "this tab"), ("right", "refused")):
            expect(page.get_by_role("dialog")).to_contain_text(note)
            page.get_by_label("Key", exact=True).fill(key)
            page.get_by_role("button", name="Connect").click()
        expect(page.locator("#model")).to_have_text("omni")
        page.reload()
        page.get_by_role("button", name="API key").click()
        expect(page.get_by_role("dialog")).to_contain_text("this tab")
        page.get_by_role("button", name="Cancel").click()
        expect(page.get_by_label("Speak the replies")).to_be_disabled()
        expect(page.get_by_label("Speak the replies")).to_be_hidden()
        ask(page, "x" * 200)
        expect(page.locator(".reply .text")).to_have_text("x" * 200)
        page.evaluate(HAND_OVER, ["drop", "clip.wav", "audio/wav"])
        for name in ("Attach a picture", "Send", "Remove clip.wav"):
            expect(page.get_by_role("button", name=name)).to_be_in_viewport(ratio=1)
        assert page.evaluate("scroller.scrollWidth <= 320 && document.body.scrollWidth <= 320")

        page.get_by_label("Remove clip.wav").click()
        for width, height in ((568, 320), (844, 390)):
            page.set_viewport_size({"width": width, "height": height})
            assert page.locator("#scroller").bounding_box()["height"] > 0.75 * height
            for name in ("New chat", "API key", "Send"):
                expect(page.get_by_role("button", name=name)).to_be_in_viewport(ratio=1)


def test_a_replay_silences_all_else_and_can_be_stopped(visit, echo):
    page = visit(echo)
    attach(page, ("one.wav", clip(16000)), ("two.wav", clip(16000)))
    ask(page, "forever")
    until(page, "scheduled.length > 0")
    playing = "[...log.querySelectorAll('audio')].filter(a => !a.paused).map(a => a.ariaLabel)"
    for name in ("one.wav", "two.wav"):
        page.get_by_label(name).evaluate("audio => { audio.loop = true; return audio.play() }")
        assert page.evaluate(playing) == [name]
    expect(page.locator("[data-name=Stopped]")).to_be_visible()
    assert page.evaluate("scheduled.every(piece => piece.stopped || piece.ended)")
    page.get_by_role("button", name="Stop").click()
    assert page.evaluate(playing) == []
    expect(page.get_by_role("button", name="Stop")).to_be_disabled()


def test_a_reload_keeps_the_chat_the_draft_and_the_settings(visit, echo):
    page = visit(echo)
    page.get_by_label("System prompt").fill("Be brief.")
    attach(page, ("red.png", picture()))
    ask(page, "hi")
    expect(page.get_by_label("The spoken reply")).to_be_attached()
    attach(page, ("next.wav", clip(100)))
    page.get_by_label("Message").fill("and then")
    shown = page.locator("#log").inner_text()
    page.reload()
    expect(page.locator("#log")).to_have_text(shown, use_inner_text=True)
    expect(page.get_by_alt_text("red.png")).to_have_js_property("naturalWidth", 5)
    until(page, "document.querySelector('.reply audio').duration > 0")
    page.get_by_role("button", name="Send").click()
    await_replies(page, 2)
    assert said_to_the_model() == [
        ("system", "Be brief."),
        ("user", "image", "hi"),
        ("assistant", "hi"),
        ("user", "audio", "and then"),
    ]

    page.get_by_role("button", name="New chat").click()
    wait_until(lambda: page.evaluate(COUNT_KEPT_FILES) == 0)
    page.reload()
    expect(page.locator("#model")).to_have_text("omni")
    expect(page.locator("#welcome")).to_be_visible()


def test_reasoning_is_folded_and_stays_out_of_the_history(visit, echo):
    deltas = [{"reasoning_content": MARKUP}, {"reasoning_content": " so"}, {"content": "Four."}]
    lines = [*(json.dumps({"choices": [{"delta": delta}]}) for delta in deltas), "[DONE]"]
    stream = "".join(f"data: {line}\n\n" for line in lines)
    page = visit(echo)
    page.route("**/completions", lambda route: route.fulfill(body=stream), times=1)
    ask(page, "2+2")
    await_replies(page, 1)
    expect(page.locator(".reasoning p")).to_be_hidden()
    page.get_by_text("Reasoning").click()
    assert page.locator(".reasoning p").inner_text() == f"{MARKUP} so"
    ask(page, "sure")
    await_replies(page, 2)
    assert said_to_the_model()[1] == ("assistant", "Four.")
    expect(page.locator(".reasoning:visible")).to_have_count(1)


def test_a_refused_file_is_named_and_fails_no_later_message(visit, echo):
    page = visit(echo)
    attach(page, ("first.png", picture()))
    ask(page, "one")
    await_replies(page, 1)
    attach(page, ("good.png", picture()), ("empty.png", b""), ("bad.png", b"not a picture"))
    expect(page.get_by_role("alert")).to_have_text("empty.png is empty.")

    page.route("**/completions", lambda route: None)  # An upload that takes its time.
    ask(page, "two")
    expect(page.locator(".user")).to_have_count(2)
    page.keyboard.press("Escape")
    expect(page.get_by_label("Message")).to_have_value("two")
    expect(page.locator(".user")).to_have_count(1)
    page.unroute_all(behavior="ignoreErrors")

    page.get_by_role("button", name="Send").click()
    expect(page.get_by_role("alert")).to_have_text(re.compile(r"^bad\.png: .*taken out", re.DOTALL))
    expect(page.locator("#attachments img")).to_have_attribute("alt", "good.png")
    page.get_by_role("button", name="Send").click()
    await_replies(page, 2)
    assert said_to_the_model()[::2] == [("user", "image", "one"), ("user", "image", "two")]

    refusal = {"error": {"message": "image 0: this model takes no images"}}
    page.route("**/completions", lambda route: route.fulfill(status=400, json=refusal), times=1)
    ask(page, "three")
    expect(page.get_by_role("alert")).to_contain_text("first.png: this model takes no images")
    page.get_by_role("button", name="Send").click()
    await_replies(page, 3)
    assert said_to_the_model()[0] == ("user", "one")


def test_the_size_limit_is_stated_and_old_files_make_room(visit, echo):
    with serving(echo.omni, max_request_bytes=400_000) as server:
        page = visit(server)
        attach(page, ("huge.wav", clip(200_000)))
        expect(page.get_by_role("alert")).to_have_text(
            "huge.wav is too large: it has 0.4 MB. The files of a message may have 0.3 MB in all."
        )
        for turn in (1, 2, 3):
            attach(page, (f"{turn}.wav", clip(60_000 + turn)))
            ask(page, "hi")
            await_replies(page, turn)
    assert [len(audio.samples) for audio in Echo.prompt.media["audio"]] == [60_002, 60_003]
    expect(page.locator(".left-out:visible")).to_contain_text("1.wav. The whole chat is sent")


def test_a_pdf_goes_as_its_pages(visit, echo):
    sheet, page = sample_image(), visit(echo)
    report = saved(sheet, "PDF", save_all=True, append_images=[sheet])
    attach(page, ("report.pdf", report), ("cut.pdf", report[:40]))
    ask(page, "hi")
    expect(page.get_by_role("alert")).to_contain_text("cut.pdf: ")
    page.get_by_role("button", name="Send").click()
    await_replies(page, 1)
    assert said_to_the_model() == [("user", "image", "image", "hi")]
    expect(page.locator(".user .document")).to_have_text("report.pdf")
    attach(page, ("bad.png", b"not a picture"))  # The server counts it after the pages.
    ask(page, "and this")
    expect(page.get_by_role("alert")).to_contain_text("bad.png: ")


def test_a_video_file_with_only_sound_is_a_clip(visit, echo):
    page = visit(echo)
    attach(page, ("memo.webm", muxed("webm", samples=sweep(48000), audio_codec="libopus")))
    ask(page, "hi")
    await_replies(page, 1)
    assert said_to_the_model() == [("user", "audio", "hi")]
    expect(page.locator(".user audio")).to_be_visible()
