"""A real server on loopback, in a thread of the test's process."""

import threading
from contextlib import contextmanager
from types import SimpleNamespace

import httpx2 as httpx
import openai

from omni_runtime.server.settings import ServerSettings
from omni_runtime.server.transport.listener import Server, reserve, url_of


@contextmanager
def serving(omni, tls=None, **settings):
    """Gives the server's `url`, an OpenAI `client` and a plain `http` client."""
    ready = threading.Event()
    settings = ServerSettings(**{"served_model_name": ["omni"], "drain_timeout": 0} | settings)
    with reserve("127.0.0.1", 0) as sock:
        url, server = url_of(sock, bool(tls)), Server(omni, settings, sock, ready.set, tls)
        thread = threading.Thread(target=server.run, daemon=True)
        thread.start()
        try:
            assert ready.wait(60)
            with httpx.Client(base_url=url, trust_env=False, timeout=120, verify=False) as http:
                key = next(iter(settings.api_key), "none")
                client = openai.OpenAI(
                    base_url=f"{url}/v1", api_key=key, max_retries=0, http_client=http
                )
                yield SimpleNamespace(url=url, client=client, http=http, server=server, omni=omni)
        finally:
            server.should_exit = True
            thread.join(60)
