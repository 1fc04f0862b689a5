"""`omni-runtime bench`: over HTTP, and as a sweep."""

import base64
import json
import socket
from xml.etree import ElementTree

import pytest
from helpers import ROOT
from serving import serving

from omni_runtime import AsyncOmni, EngineGenerateError
from omni_runtime.cli import main
from omni_runtime.cli.bench.plot import sweep_svg
from omni_runtime.cli.bench.remote import ChatEvents

SLEEPING = ROOT / "benchmarks" / "sleeping.yaml"
NO_SLEEP = {"step_ms": 0, "row_ms": 0}
SVG = "{http://www.w3.org/2000/svg}"


@pytest.fixture(scope="module")
def omni():
    with AsyncOmni(deploy_config=SLEEPING, executor="inline", **NO_SLEEP) as engine:
        yield engine


@pytest.fixture(scope="module")
def url(omni):
    with serving(omni, api_key=["secret"]) as server:
        yield server.url


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.setenv("OMNI_RUNTIME_API_KEY", "secret")

    def run(flags, *more):
        assert main(["bench", *flags.split(), *map(str, more), "--json", str(tmp_path / "r")]) == 0
        return json.loads((tmp_path / "r").read_text())

    return run


def contents(report):
    return [(r["text"], r["tokens"], round(r["audio_s"], 6)) for r in report["requests"]]


def test_http_gives_the_figures_of_the_python_api(bench, omni, url):
    work = "--num-prompts 3 --output-tokens 5 15"
    local = bench(
        f"{work} --executor inline --set step_ms=0 --set row_ms=0 --deploy-config", SLEEPING
    )
    # The sleeping talker makes 0.32 s of speech of a token.
    assert [item[1:] for item in contents(local)] == [(5, 1.6), (10, 3.2), (15, 4.8)]
    remote = bench(f"{work} --url {url}/v1/")
    assert contents(remote) == contents(local)
    assert remote.keys() == local.keys()
    assert remote["peak_memory_bytes"] is None
    assert all(0 < r["first_text_s"] <= r["total_s"] for r in remote["requests"])
    with serving(omni, response_style="vllm-omni") as server:
        assert contents(bench(f"{work} --url {server.url}")) == contents(local)
    assert bench(f"{work} --url {url} --modalities text")["first_audio_s"] is None


def test_a_sweep_up_to_256_streams(bench, url, tmp_path, capsys):
    plot = tmp_path / "sweep.svg"
    sweep = bench(f"--url {url} --concurrency 4 256 --output-tokens 2 2 --plot", plot)["sweep"]
    assert [(level["concurrency"], level["num_requests"]) for level in sweep] == [
        (4, 16),
        (256, 256),
    ]
    assert set(contents(sweep[1])) == {(" quick brown", 2, 0.64)}
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[2:]]
    assert [(row[0], row[2]) for row in rows] == [
        (str(level["concurrency"]), f"{level['audio_s_per_s']:.2f}") for level in sweep
    ]
    assert "Time to first audio" in plot.read_text()


def test_the_plot_puts_each_point_at_its_values():
    def level(concurrency, rate, median, worst):
        latency = {"first_text_s": {"median": median, "max": worst}, "first_audio_s": None}
        return {"concurrency": concurrency, "tokens_per_s": rate, **latency}

    svg = ElementTree.fromstring(sweep_svg([level(8, 300, 0.4, 0.6), level(2, 100, 0.1, 0.2)]))
    labels = {text.text: text.attrib for text in svg.iter(f"{SVG}text")}
    baseline = 4  # A label of the vertical axis stands this far below its line.
    expected = [("100", "0.1"), ("300", "0.4"), ("100", "0.2"), ("300", "0.6")]
    assert [(float(dot.get("cx")), float(dot.get("cy"))) for dot in svg.iter(f"{SVG}circle")] == [
        pytest.approx((float(labels[x]["x"]), float(labels[y]["y"]) - baseline), abs=0.1)
        for x, y in expected
    ]


def test_events_may_be_cut_anywhere():
    deltas = [{"content": "é\u2028"}, {"audio": {"data": base64.b64encode(bytes(482)).decode()}}]
    chunks = [json.dumps({"choices": [{"delta": delta}]}, ensure_ascii=False) for delta in deltas]
    events = ChatEvents()
    for byte in "".join(f"data: {chunk}\n\n" for chunk in (*chunks, "[DONE]")).encode():
        events.feed(bytes([byte]))
    assert (events.record.text, events.record.audio_s, events.done) == (
        "é\u2028",
        241 / 24000,
        True,
    )
    with pytest.raises(EngineGenerateError, match="the stage died"):
        events.feed(b'data: {"error": {"message": "the stage died"}}\n\n')


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--url {url} --api-key wrong", "401: the API key is wrong"),
        ("--url {url} --api-key secret --model other", "404: there is no model 'other'"),
        ("--url {url}/elsewhere --api-key secret", "404: there is no route"),
        ("--url {closed}", "cannot reach http://127.0.0.1"),
        ("--url 127.0.0.1:8000", "must have the form http://HOST:PORT"),
        ("--url {url} --dtype float16", "--dtype has no effect with --url"),
        ("--api-key secret", "--api-key needs --url"),
        ("--plot sweep.png", "must end in .svg"),
        ("--json no/such/folder.json", "its folder does not exist"),
    ],
)
def test_a_mistake_is_one_line_that_names_it(url, flags, cause, capsys):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        closed = f"http://127.0.0.1:{silent.getsockname()[1]}"
        assert main(["bench", *flags.format(url=url, closed=closed).split()]) == 1
    assert cause in capsys.readouterr().err
