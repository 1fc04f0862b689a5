"""Who may open a call, and what it may name."""

import json
import logging
import socket
import ssl
import subprocess
import time

import pytest
from realtime_lines import Line, Partner, calling, message, socket_to, words_in
from serving import serving
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from omni_runtime.cli import main
from omni_runtime.samples import sample_image
from omni_runtime.server.errors import ApiError
from omni_runtime.server.realtime import secrets
from omni_runtime.server.transport.tls import load_certificate

KEY, OTHER_KEY, PAGE = "first-key", "second-key", "https://app.test"
SECRETS = "/v1/realtime/client_secrets"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    (folder / "open").mkdir()
    for name in ("open/a.png", "b.png"):
        sample_image().resize((8, 8)).save(folder / name)
    return folder


@pytest.fixture(scope="module")
def locked(omni, folder):
    settings = {"allowed_local_media_path": folder / "open", "max_request_bytes": 100_000}
    with serving(omni, api_key=[KEY, OTHER_KEY], allowed_origins=[PAGE], **settings) as server:
        yield server


@pytest.fixture(scope="module")
def plain(omni):
    with serving(omni) as server:
        yield server


def refusal(opening):
    with pytest.raises(InvalidStatus) as refused, opening():
        pass
    response = refused.value.response
    assert response.headers["x-request-id"]
    return response.status_code, json.loads(response.body)["error"]["code"]


def refused(server, **options):
    return refusal(lambda: socket_to(server, **options))


def as_a_page(key):
    return {"subprotocols": [f"openai-insecure-api-key.{key}", "realtime", "openai-project.a"]}


def test_a_call_needs_the_key_which_is_never_echoed_or_logged(locked, caplog):
    for options in ({}, {"key": "wrong"}, {"key": "é"}, as_a_page("wrong"), {"path": "/health"}):
        assert refused(locked, **options) == (401, "invalid_api_key")
    caplog.set_level(logging.DEBUG)
    caplog.set_level(logging.ERROR, "websockets.client")
    caplog.handler.setLevel(logging.DEBUG)
    for options, chosen in (({"key": KEY}, None), (as_a_page(KEY), "realtime")):
        with calling(locked, **options) as line:
            line.ask("raise this")
            response = line.socket.response
        assert line.socket.subprotocol == chosen and KEY not in str(response.headers)
        assert response.headers["x-request-id"] in caplog.text
        assert "sec-websocket-extensions" not in response.headers
    assert KEY not in caplog.text


def test_another_page_may_not_call_unless_it_is_listed(plain, locked):
    for origin in (PAGE, "null", "http://127.0.0.1:1"):
        assert refused(plain, origin=origin) == (403, "origin_not_allowed")
    assert refused(locked, key=KEY, origin="https://other.test") == (403, "origin_not_allowed")
    for server, origin in ((plain, plain.url), (locked, PAGE)):
        with calling(server, key=KEY, origin=origin) as line:
            assert line.session["model"] == "omni"


def test_a_strangers_name_for_loopback_is_refused(plain):
    with socket.create_connection(("127.0.0.1", int(plain.url.rpartition(":")[2]))) as sock:
        url, origin = "ws://rebound.test/v1/realtime", "http://rebound.test"
        assert refusal(lambda: connect(url, sock=sock, origin=origin)) == (403, "host_not_allowed")


def test_a_wrong_address_is_explained(plain):
    assert refused(plain, path="/v1/realtime?model=llama") == (404, "model_not_found")
    assert refused(plain, path="/realtime") == (404, None)
    for query in ("call_id=a", "intent=translation"):
        assert refused(plain, path=f"/v1/realtime?{query}") == (400, "invalid_value")
    assert plain.http.get("/v1/realtime").status_code == 426


def test_a_page_and_a_beta_client_are_refused_in_an_event(plain):
    for options, code in (
        ({"headers": {"OpenAI-Beta": "realtime=v1"}}, "beta_api_shape_disabled"),
        ({"subprotocols": ["realtime", "openai-beta.realtime-v1"]}, "beta_api_shape_disabled"),
        ({"subprotocols": ["realtime"], "path": "/v1/realtime?model=llama"}, "model_not_found"),
    ):
        with socket_to(plain, **options) as sock:
            (event,), close_code = Line(sock).rest()
        assert (event["error"]["code"], close_code) == (code, 1008)


def test_images_are_under_the_rules_for_media(locked, folder):
    def picture(url):
        return message({"type": "input_image", "image_url": str(url)})

    with calling(locked, key=KEY) as line:
        line.add(picture(folder / "open/a.png"))
        for url, problem in (
            (folder / "b.png", "not under"),
            (f"{locked.url}/", "private address"),
        ):
            for kind, fields in (
                ("conversation.item.create", {"item": picture(url)}),
                ("response.create", {"response": {"input": [picture(url)]}}),
            ):
                assert problem in line.refusal(kind, **fields)["message"]
        (folder / "open/big.png").write_bytes(bytes(100_000))
        error = line.refusal("conversation.item.create", item=picture(folder / "open/big.png"))
        assert error["code"] == "request_too_large"


def test_a_message_over_the_limit_ends_the_call_without_a_fault(locked, caplog):
    with calling(locked, key=KEY) as line:
        line.ask("forever", until="output_audio.delta")
        line.send("input_audio_buffer.append", audio="A" * 100_000)
        assert line.rest()[1] in (1009, None)  # The reset may overtake the close.
    assert not caplog.records


def salt_of(server, **options):
    with calling(server, **options) as line:
        line.ask("hello")
    return Partner.requests[-1].prompt.cache_salt


def test_callers_share_no_cache(locked):
    callers = [{"key": KEY}, {"key": OTHER_KEY}]
    callers += [{"key": KEY, "headers": {"OpenAI-Safety-Identifier": "ann"}}]
    callers += [{"key": locked.client.realtime.client_secrets.create().value} for _ in range(2)]
    salts = [salt_of(locked, **options) for options in callers]
    assert len(set(salts)) == len(callers) and salt_of(locked, **as_a_page(KEY)) == salts[0]


def test_a_secret_opens_calls_with_its_session_and_nothing_else(locked):
    session = {"type": "realtime", "instructions": "say preset", "output_modalities": ["text"]}
    made = locked.client.realtime.client_secrets.create(
        session=session, expires_after={"anchor": "created_at", "seconds": 7200}
    )
    type(made).model_validate(made.to_dict(), strict=True)
    assert made.expires_at == pytest.approx(time.time() + 7200, abs=600)
    for options in ({"key": made.value}, as_a_page(made.value)):
        with calling(locked, **options) as line:
            assert words_in(line.ask("hello")) == "preset "
    headers = {"Authorization": f"Bearer {made.value}"}
    for path in (SECRETS, "/v1/chat/completions", "/v1/models", "/status"):
        assert locked.http.post(path, headers=headers).status_code == 401
    assert locked.http.post(SECRETS).status_code == 401


def test_a_secret_expires_even_with_no_key_but_its_call_goes_on(plain):
    body = {"session": {"type": "transcription"}, "expires_after": {"seconds": 10}}
    value = plain.http.post(SECRETS, json=body).json()["value"]
    with calling(plain, key=value) as line:
        plain.server.service.client_secrets._by_digest.expire(time.time() + 11)
        assert refused(plain, key=value) == (401, "invalid_api_key")
        assert line.update()["type"] == "transcription"


def test_a_wrong_request_for_a_secret_is_named(plain):
    for body, param in (
        ({"expires_after": {"seconds": 9}}, "expires_after.seconds"),
        ({"session": {}}, "session.type"),
        ({"session": {"type": "chat"}}, "session.type"),
        ({"session": {"type": "realtime", "voice": "ash"}}, "session.voice"),
    ):
        response = plain.http.post(SECRETS, json=body)
        assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_no_secret_is_dropped_to_make_room_but_an_expired_one_is():
    store, large = secrets.ClientSecrets(), bytes(30_000_000)
    first, _ = (store.add(secrets.Secret(large, time.time() + 600)) for _ in range(2))
    with pytest.raises(ApiError, match="too many"):
        store.add(secrets.Secret(large, time.time() + 600))
    assert store.find(first) and not store.find(f"{first}0")
    store._by_digest.expire(time.time() + 601)
    assert store.add(secrets.Secret(large, time.time() + 600))


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    """`a.crt` with `a.key`, and `b.crt` with `b.key`, whose password is "word"."""
    folder = tmp_path_factory.mktemp("tls")
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=localhost"
    command += " -addext subjectAltName=IP:127.0.0.1"
    for own in ("-out a.crt -keyout a.key -nodes", "-out b.crt -keyout b.key -passout pass:word"):
        subprocess.run(f"{command} {own}".split(), cwd=folder, check=True, capture_output=True)
    return folder


def test_a_call_over_tls(omni, certificates):
    tls = load_certificate(certificates / "b.crt", certificates / "b.key", "word")
    trust = ssl.create_default_context(cafile=certificates / "b.crt")
    with serving(omni, tls) as server, calling(server, ssl=trust, origin=server.url) as line:
        assert server.url.startswith("https://") and server.http.get("/health").is_success
        assert words_in(line.ask("hello")) == "hello "


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        ("--ssl-keyfile a.key", "need --ssl-certfile"),
        ("--ssl-certfile c.crt", "--ssl-certfile: cannot open c.crt"),
        ("--ssl-certfile a.crt --ssl-keyfile .", "--ssl-keyfile: cannot open"),
        ("--ssl-certfile a.crt", "--ssl-keyfile a key"),
        ("--ssl-certfile a.key --ssl-keyfile a.crt", "must hold a certificate"),
        ("--ssl-certfile b.crt --ssl-keyfile a.key", "is not that of the certificate"),
        ("--ssl-certfile b.crt --ssl-keyfile b.key", "password is needed"),
        ("--ssl-certfile b.crt --ssl-keyfile b.key --ssl-keyfile-password no", "password is wrong"),
    ],
)
def test_a_wrong_certificate_is_told_before_any_model_loads(
    certificates, flags, problem, monkeypatch, capsys
):
    monkeypatch.chdir(certificates)
    monkeypatch.delattr("omni_runtime.api.base.OmniBase.from_cli_args")
    assert main(["serve", "--port", "0", "--executor", "inline", *flags.split()]) == 1
    assert problem in capsys.readouterr().err
