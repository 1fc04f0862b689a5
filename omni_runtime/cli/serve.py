"""Serve a pipeline over HTTP, with OpenAI's API and a playground page."""

import argparse
import gc
import ipaddress
import json
import math
import os
import re
import signal
import sys
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from ..api.async_omni import AsyncOmni
from ..errors import ConfigError
from ..heap import keep_no_large_blocks
from ..server.settings import RESPONSE_STYLES, ServerSettings
from .flags import API_KEY_VARIABLE, add_engine_flags, positive_int

# The second, so that a server moved over from vLLM does not silently lose its key.
_KEY_VARIABLES = (API_KEY_VARIABLE, "VLLM_API_KEY")
_OPEN_FILES = 65_536


def add_arguments(parser: argparse.ArgumentParser) -> None:
    usual = ServerSettings()
    parser.add_argument("model_tag", nargs="?", metavar="MODEL", help="the same as --model")
    add = parser.add_argument_group("service").add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=_port, default=8000, help="0 takes a free one (default: %(default)s)")
    several: dict[str, Any] = {"nargs": "+", "action": "extend"}
    add("--served-model-name", metavar="NAME", help="(default: the model's id)", **several)
    add(
        "--api-key",
        type=_key,
        action="append",  # If it took several, a MODEL after it would become a key.
        metavar="KEY",
        help=f"clients must send it; repeat the flag for more (default: ${API_KEY_VARIABLE})",
    )
    add(
        "--allowed-origins",
        type=_origin,
        metavar="ORIGIN",
        help="web pages that may call the server, such as https://app.example.com",
        **several,
    )
    add(
        "--allowed-local-media-path",
        type=_folder,
        metavar="FOLDER",
        help="clients may name the files under it (default: no files)",
    )
    add(
        "--allowed-media-domains",
        type=_domain,
        metavar="DOMAIN",
        help="fetch media only from these, such as example.com or *.example.com",
        **several,
    )
    add(
        "--allowed-media-networks",
        type=ipaddress.ip_network,
        metavar="CIDR",
        help="private networks that media may also be fetched from",
        **several,
    )
    add(
        "--max-request-bytes",
        type=positive_int,
        metavar="BYTES",
        help=f"for a body and the media that it names (default: {usual.max_request_bytes})",
    )
    add(
        "--total-request-bytes",
        type=positive_int,
        metavar="BYTES",
        help="for those of all requests; past it, they wait (default: 4 x --max-request-bytes)",
    )
    add(
        "--media-timeout",
        type=_seconds,
        metavar="SECONDS",
        help=f"to fetch all of a request's media (default: {usual.media_timeout})",
    )
    add(
        "--drain-timeout",
        type=_seconds,
        metavar="SECONDS",
        help=f"for requests to finish after SIGTERM (default: {usual.drain_timeout})",
    )
    add(
        "--response-style",
        choices=RESPONSE_STYLES,
        help="vllm-omni speaks unless told not to, and streams audio in delta.content",
    )
    parser.add_argument(
        "--stage-overrides",
        type=_stage_overrides,
        default={},
        metavar="JSON",
        help="""deploy keys by stage, such as '{"0": {"max_num_seqs": 8}}'""",
    )
    parser.add_argument(
        "--async-chunk",
        action=argparse.BooleanOptionalAction,
        help="pass partial results between stages (default: the deploy file's)",
    )
    parser.add_argument("--max-model-len", type=positive_int, metavar="TOKENS")
    for flag in ("--omni", "--trust-remote-code"):
        parser.add_argument(flag, action="store_true", help="no effect; for vLLM-Omni's scripts")
    add_engine_flags(parser)
    parser.set_defaults(usage_error=parser.error)


def run(args: argparse.Namespace) -> int:
    from ..server.transport.listener import Server, is_loopback, reserve, url_of

    if args.model_tag and args.model and args.model_tag != args.model:
        args.usage_error("give the model once, as MODEL or as --model")
    args.model = args.model or args.model_tag
    del args.trust_remote_code
    settings = _settings(args)
    _allow_many_connections()
    if args.executor != "inline":
        keep_no_large_blocks()
    with reserve(args.host, args.port) as sock:
        url = url_of(sock)
        if not settings.api_key and not is_loopback(sock):
            _say(
                f"omni-runtime: warning: {url} is open to other machines and has no API key, so "
                f"anyone who reaches it can use it. Set --api-key or {API_KEY_VARIABLE}."
            )
        _say("Starting the stages. A first run downloads their weights.")
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
        with AsyncOmni.from_cli_args(args, **args.stage_overrides | dict(args.set)) as omni:

            def announce() -> None:
                gc.freeze()  # A full collection over the libraries' objects would stall streams.
                print(f"Serving {server.service.model_names[0]} at {url}", flush=True)

            server = Server(omni, settings, sock, announce)
            server.run()
    return 0


def _settings(args: argparse.Namespace) -> ServerSettings:
    given = {field.name: getattr(args, field.name, None) for field in fields(ServerSettings)}
    variable = next((name for name in _KEY_VARIABLES if name in os.environ), None)
    if variable and not args.api_key:
        if not os.environ[variable].strip():  # Most likely a secret that failed to load.
            raise ConfigError(f"{variable} is empty; give it a key, or unset it")
        given["api_key"] = [os.environ[variable].strip()]
    settings = ServerSettings(**{name: value for name, value in given.items() if value is not None})
    if (settings.total_request_bytes or math.inf) < settings.max_request_bytes:
        args.usage_error("--total-request-bytes must be at least --max-request-bytes")
    return settings


def _allow_many_connections() -> None:
    if sys.platform == "win32":  # It has no such limit.
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def _require(condition: object, expected: str, text: str) -> None:
    if not condition:
        raise argparse.ArgumentTypeError(f"expected {expected}, not '{text}'")


def _port(text: str) -> int:
    _require(text.isdecimal() and int(text) < 2**16, "a port from 0 to 65535", text)
    return int(text)


def _seconds(text: str) -> float:
    seconds = math.nan
    with suppress(ValueError):
        seconds = float(text)
    _require(0 <= seconds < math.inf, "a number of seconds", text)
    return seconds


def _key(text: str) -> str:
    _require(text.strip(), "a key", text)
    return text.strip()


def _origin(text: str) -> str:
    origin = text.lower().removesuffix("/")
    _require(re.fullmatch(r"\*|[a-z-]+://[^/\s]+", origin), "an origin like https://host", text)
    return origin


def _domain(text: str) -> str:
    _require(
        re.fullmatch(r"(\*\.)?[\w-]{1,63}(\.[\w-]{1,63})*", text, re.ASCII), "a host's name", text
    )
    return text


def _folder(text: str) -> Path:
    if os.open not in os.supports_dir_fd:
        raise argparse.ArgumentTypeError("this system cannot keep links from leading out of it")
    _require(text and Path(text).expanduser().is_dir(), "a folder that exists", text)
    return Path(text).expanduser().absolute()


def _stage_overrides(text: str) -> dict[str, Any]:
    stages = None
    with suppress(ValueError):
        stages = json.loads(text)
    if not isinstance(stages, dict) or not all(
        stage.isdecimal() and isinstance(keys, dict) for stage, keys in stages.items()
    ):
        raise argparse.ArgumentTypeError(f"""expected JSON like '{{"0": {{...}}}}', not '{text}'""")
    return {f"stage_{s}_{key}": value for s, keys in stages.items() for key, value in keys.items()}
