"""One server with the default model, for stock clients that are told nothing but its address."""

import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from recorder import Recorder

ROOT = Path(__file__).parents[2]
RECORDINGS = ROOT / "tests/server/client_requests"
LOOPBACK = ("127.0.0.1", "::1", "localhost")

# Before any client is imported: some report or download as they load.
os.environ.update(
    LITELLM_LOCAL_MODEL_COST_MAP="true",
    LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS="true",
    LITELLM_MODE="PRODUCTION",  # It then reads no .env file.
    LANGSMITH_TRACING="false",
    LANGSMITH_TRACING_V2="false",
    OPENAI_AGENTS_DISABLE_TRACING="true",
    OTEL_SDK_DISABLED="true",
    ORT_DISABLE_TELEMETRY="1",
    NO_PROXY="127.0.0.1",
)

_refused_hosts = []


def _keep_to_loopback(event, args):
    if event == "socket.getaddrinfo":
        host = args[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(args[1], tuple):
        host = args[1][0]
    else:
        return
    if host is not None and os.fsdecode(host) not in LOOPBACK:
        _refused_hosts.append(host)
        raise PermissionError(f"these checks keep to loopback, and a client asked for {host}")


sys.addaudithook(_keep_to_loopback)


def pytest_addoption(parser):
    parser.addoption("--server-python", help="the Python in which omni-runtime is installed")
    parser.addoption("--port", type=int, help="use the server that already runs on this port")
    parser.addoption("--record", action="store_true", help=f"rewrite the files in {RECORDINGS}")


@contextmanager
def _started_server(python):
    command = [python, "-m", "omni_runtime", "serve", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            announcement = next((line for line in server.stdout if line.startswith("Serving")), "")
            assert announcement, "the server did not start"
            yield urlsplit(announcement.split()[-1]).port
        finally:
            server.terminate()


@pytest.fixture(scope="session")
def server_port(pytestconfig):
    with ExitStack() as stack:
        python = pytestconfig.getoption("server_python")
        yield pytestconfig.getoption("port") or stack.enter_context(_started_server(python))


@pytest.fixture(scope="session")
def recorder(server_port, pytestconfig):
    if not pytestconfig.getoption("record"):
        yield None
        return
    with Recorder(server_port) as recorder:
        yield recorder


@pytest.fixture(scope="session", autouse=True)
def base_url(server_port, recorder):
    """Such as http://127.0.0.1:8000/v1. Clients that read OPENAI_BASE_URL need no argument."""
    url = f"http://127.0.0.1:{recorder.port if recorder else server_port}/v1"
    os.environ.update(OPENAI_BASE_URL=url, OPENAI_API_BASE=url, OPENAI_API_KEY="none")
    return url


@pytest.fixture
def socket_url(base_url):
    return f"{base_url.replace('http', 'ws', 1)}/realtime"


@pytest.fixture(scope="module", autouse=True)
def _recorded(recorder, request):
    yield
    if recorder:
        recorder.save(RECORDINGS / f"{request.path.stem.removeprefix('test_')}.jsonl")


@pytest.fixture
def recorded_call(recorder, request):
    """The test's events get a file of their own."""
    if recorder:
        recorder.requests.clear()
    yield
    if recorder:
        name = request.node.name.removeprefix("test_").replace("[", "_").removesuffix("]")
        recorder.save(RECORDINGS / f"calls/{name}.jsonl")


@pytest.fixture(autouse=True)
def _no_other_host():
    """A client may swallow the refusal."""
    yield
    hosts, _refused_hosts[:] = list(_refused_hosts), []
    assert not hosts


@pytest.fixture(scope="session")
def clip():
    """A FLAC file that says "The weather will be sunny and warm tomorrow." """
    return ROOT / "omni_runtime/samples/weather.flac"


@pytest.fixture(scope="session")
def anyio_backend():
    """For tests that are marked `anyio`."""
    return "asyncio"


@pytest.fixture(scope="session", autouse=True)
async def _one_event_loop(anyio_backend):
    """Some clients keep their connections from one test to the next."""
    yield
