"""The memory that bodies, downloads and unread output take."""

import asyncio
import base64
import gc
import json
import random
import select
import socket
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_network

import pytest
from client_calls import SPOKEN, ask, clip, events, picture, sent_by_hand
from helpers import wait_until
from server_stages import parrot_engine, sung, user
from serving import serving

from omni_runtime.server.settings import ServerSettings
from omni_runtime.server.transport.budget import FREE_BYTES, Budget, Share
from omni_runtime.server.transport.spool import Spool

MB = 10**6
CHAT = "/v1/chat/completions"
LOOPBACK = {"allowed_media_networks": [ip_network("127.0.0.1/32")]}


@pytest.fixture(scope="module")
def omni():
    with parrot_engine() as omni:
        yield omni


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    (folder / "large.png").write_bytes(picture() + bytes(3 * MB))
    handler = partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as files:
        threading.Thread(target=files.serve_forever, args=[0.02], daemon=True).start()
        files.folder, files.url = folder, f"http://127.0.0.1:{files.server_port}"
        yield files
        files.shutdown()


def inline(data):
    return f"data:;base64,{base64.b64encode(data).decode()}"


def about(*urls, text="a", **fields):
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return {"messages": user(*parts, text), **fields}


def stalled_upload(server, announced, sent):
    sock = socket.create_connection(("127.0.0.1", server.http.base_url.port), 60)
    head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {announced}\r\n\r\n"
    sock.sendall(head.encode() + b" " * sent)
    return sock


@contextmanager
def traced():
    """Without the collector, which in a server may not come by for a long time."""
    gc.disable()
    tracemalloc.start()
    try:
        yield lambda: tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
        gc.enable()


@pytest.mark.parametrize("seed", range(20))
def test_in_any_order_all_requests_finish_within_the_budget(seed):
    rng, limit = random.Random(seed), (1 + seed % 4) * 4 * MB
    budget, kept = Budget(ServerSettings(max_request_bytes=4 * MB, total_request_bytes=limit)), {}

    async def pause():
        for _ in range(rng.randrange(5)):
            await asyncio.sleep(0)

    async def fetch(share):
        for _ in range(rng.randrange(6)):
            await share.take(count := rng.randrange(400_000))
            kept[share] = kept.get(share, 0) + count
            assert sum(max(0, size - FREE_BYTES) for size in kept.values()) <= limit
            await pause()

    async def request(share):
        try:
            await asyncio.gather(fetch(share), fetch(share))
            if rng.random() < 0.8:
                share.complete()
            await pause()
        finally:
            del kept[share]
            share.release()

    async def crowd():
        kept.update((Share(budget), 0) for _ in range(40))
        await asyncio.wait_for(asyncio.gather(*map(request, list(kept))), 60)

    asyncio.run(crowd())
    assert (budget.held, budget.held_by_incomplete, budget.num_waiting) == (0, 0, 0)


def test_work_over_the_budget_waits_while_text_is_answered(omni, files, monkeypatch):
    decoding, real = threading.Event(), omni._coordinator.submit

    def submit(ticket, parsed, sampling):
        """Requests with media stay before the stages until the test lets them in."""
        later = threading.Thread(target=lambda: decoding.wait() and real(ticket, parsed, sampling))
        later.start() if parsed.prompt.media else real(ticket, parsed, sampling)

    monkeypatch.setattr(omni._coordinator, "submit", submit)
    urls = [
        inline(picture() + bytes(9 * MB // 4)),  # Each takes 3 MB, so no three fit the budget.
        f"{files.url}/large.png",
        f"{files.folder}/large.png",
    ]
    settings = {"max_request_bytes": 4 * MB, "total_request_bytes": 8 * MB, **LOOPBACK}
    with (
        serving(omni, allowed_local_media_path=files.folder, **settings) as server,
        ThreadPoolExecutor(12) as pool,
    ):
        budget = server.server.service.budget
        replies = [pool.submit(server.http.post, CHAT, json=about(url)) for url in urls * 4]
        try:
            wait_until(lambda: budget.num_waiting >= 10)
            assert budget.held <= 8 * MB
            assert ask(server, "small").choices[0].message.content == "small "
        finally:
            decoding.set()
        assert [reply.result().status_code for reply in replies] == [200] * 12
        assert budget.held == 0


def test_time_spent_waiting_is_not_held_against_a_request():
    async def wait_long():
        budget = Budget(ServerSettings(max_request_bytes=MB, total_request_bytes=MB))
        first, second = Share(budget), Share(budget)
        await first.take(MB)
        asyncio.get_running_loop().call_later(0.35, first.release)
        async with second.arriving(lambda: 0.2, AssertionError):
            await second.take(MB)
        return budget.held

    assert asyncio.run(wait_long()) == MB - FREE_BYTES


def test_a_stalled_upload_gives_way_only_to_one_that_needs_its_room(omni, monkeypatch):
    monkeypatch.setattr("omni_runtime.server.transport.budget._MOST_LAG_S", 0.5)
    large = about(inline(picture() + bytes(2 * MB)))
    with (
        serving(omni, max_request_bytes=4 * MB, total_request_bytes=8 * MB) as server,
        ExitStack() as stack,
    ):
        budget, stall = server.server.service.budget, partial(stalled_upload, server, 4 * MB)
        idle = [stack.enter_context(stall(sent)) for sent in [10] * 20 + [3 * MB]]
        wait_until(lambda: budget.held == 3 * MB - FREE_BYTES)
        assert server.http.post(CHAT, json=large).status_code == 200
        assert not select.select(idle, [], [], 0.8)[0]

        idle.append(stack.enter_context(stall(3 * MB)))
        wait_until(lambda: budget.held == 2 * (3 * MB - FREE_BYTES))
        assert server.http.post(CHAT, json=large).status_code == 200
        ended = select.select(idle, [], [], 60)[0]
        assert set(ended) <= set(idle[-2:])
        assert {sock.recv(12) for sock in ended} == {b"HTTP/1.1 408"}


def test_uploads_in_every_place_do_not_keep_a_small_request_out():
    with (
        parrot_engine(max_requests=2) as omni,
        serving(omni) as server,
        stalled_upload(server, MB, 10),
        stalled_upload(server, MB, 10),
    ):
        wait_until(lambda: len(server.server.service.in_flight) == 2)
        assert ask(server).choices[0].finish_reason == "stop"
        assert server.http.post(CHAT, content=bytes(MB)).status_code == 429


@pytest.mark.parametrize("route", ["chat", "speech"])
def test_a_running_reply_holds_no_copy_of_its_upload(omni, route):
    url = inline(clip(9) + b"\xff" * 8 * MB)
    route, body = {
        "chat": (CHAT, about(inline(picture() + bytes(8 * MB)), text="forever", stream=True)),
        "speech": (
            "/v1/audio/speech",
            {"input": "forever", "ref_audio": url, "stream": True, "response_format": "pcm"},
        ),
    }[route]
    with serving(omni) as server, traced() as held, sent_by_hand(server, route, body) as sock:
        assert sock.recv(12) == b"HTTP/1.1 200"
        wait_until(lambda: held() < 4 * MB, timeout=10)
        assert server.server.service.budget.held == 0


def test_a_refused_upload_is_freed_at_once(omni, files):
    junk, large = bytes(8 * MB), inline(picture() + bytes(8 * MB))
    bodies = [
        about(large, model="absent"),
        about(large, text="refuse"),
        about(large, text="raise this"),
        about(large, f"{files.url}/absent.png"),
        about(large, n=0),
        about(large, stream="maybe"),
        about(large, modalities=["audio"], voice="absent"),
        about(large, text="forever", timeout=0.05),
        about(f"{large}!"),
        about(inline(junk)),
    ]
    requests = [{"url": CHAT, "content": json.dumps(body).encode()} for body in bodies]
    requests.append({"url": CHAT, "content": junk})
    for data in ({}, {"model": "absent"}):
        requests.append({"url": "/v1/audio/transcriptions", "files": {"file": junk}, "data": data})
    with serving(omni, **LOOPBACK) as server:
        server.http.post(**requests[-2])  # What a first refusal imports is not its upload.
        for index, request in enumerate(requests):
            with traced() as held:
                assert server.http.post(**request).status_code >= 400, index
                wait_until(lambda: held() < 4 * MB, timeout=10)


def test_so_is_one_whose_client_leaves_during_a_download(omni):
    with socket.create_server(("127.0.0.1", 0)) as silent, serving(omni, **LOOPBACK) as server:
        body = about(inline(bytes(8 * MB)), f"http://127.0.0.1:{silent.getsockname()[1]}/a")
        with traced() as held:
            with sent_by_hand(server, CHAT, body):
                fetching, _ = silent.accept()
            with fetching:
                wait_until(lambda: held() < 4 * MB, timeout=10)
        assert server.server.service.budget.held == 0


LONG = " ".join(["fifteen-letters"] * 400)  # 12 MB of 16-bit samples.


def test_a_whole_reply_waits_for_its_reader_outside_memory(omni):
    with serving(omni) as server:
        ask(server, **SPOKEN)
        body = {"messages": user(LONG), **SPOKEN}
        with traced() as held, server.http.stream("POST", CHAT, json=body) as response:
            wait_until(lambda: held() < 2 * MB, timeout=10)
            response.read()
    data = response.json()["choices"][0]["message"]["audio"]["data"]
    assert base64.b64decode(data) == sung(LONG).tobytes()


def test_a_long_whole_reply_fails_alone_once_the_disk_budget_is_spent(omni, monkeypatch):
    monkeypatch.setattr("omni_runtime.server.transport.spool._OWN_BYTES", MB // 10)
    monkeypatch.setattr("omni_runtime.server.transport.spool._SHARED_BYTES", MB)
    short, medium = ({"messages": user("fifteen-letters " * n), **SPOKEN} for n in (1, 10))
    with serving(omni) as server:
        with closing(Spool()) as unread:
            unread.append(bytes(MB))
            refused = server.http.post(CHAT, json=medium)
            assert (refused.status_code, refused.json()["error"]["code"]) == (503, "no_room")
            assert server.http.post(CHAT, json=short).status_code == 200
        assert [server.http.post(CHAT, json=medium).status_code for _ in range(4)] == [200] * 4


def test_a_stream_stops_being_made_until_its_client_reads_on():
    body = {"messages": user(LONG), "stream": True, **SPOKEN}
    with (
        parrot_engine(max_unread_bytes=MB) as omni,
        serving(omni) as server,
        server.http.stream("POST", CHAT, json=body) as response,
    ):
        (ticket,) = omni._coordinator._admitted
        wait_until(lambda: ticket.is_parked, timeout=10)
        assert ticket.unread_bytes < 2 * MB
        response.read()
    pieces = [e["choices"][0]["delta"].get("audio", {}) for e in events(response.text)[:-1]]
    assert base64.b64decode("".join(p.get("data", "") for p in pieces)) == sung(LONG).tobytes()
