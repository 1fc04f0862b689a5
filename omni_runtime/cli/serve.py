"""Serve a pipeline over HTTP, with OpenAI's API and a playground page."""

import argparse
import gc
import ipaddress
import math
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, Json, StringConstraints

from ..api.async_omni import AsyncOmni
from ..errors import ConfigError
from ..heap import keep_no_large_blocks
from ..server.settings import RESPONSE_STYLES, ServerSettings
from .flags import API_KEY_VARIABLE, STARTING, add_engine_flags, flag_type, positive_int

# The second, so that a server moved over from vLLM does not silently lose its key.
_KEY_VARIABLES = (API_KEY_VARIABLE, "VLLM_API_KEY")
_OPEN_FILES = 65_536

_Origin = Annotated[
    str,
    Field(pattern=r"^(\*|[a-z-]+://[^/\s]+)$"),
    BeforeValidator(lambda text: text.lower().removesuffix("/")),
]
_Domain = Annotated[str, Field(pattern=r"(?-u)^(\*\.)?[\w-]{1,63}(\.[\w-]{1,63})*$")]
_KeysByStage = Json[dict[Annotated[str, Field(pattern=r"^(\d+|hearing)$")], dict[str, Any]]]

_port = flag_type(Annotated[int, Field(ge=0, lt=2**16)], "a port from 0 to 65535")
_seconds = flag_type(Annotated[float, Field(ge=0, allow_inf_nan=False)], "a number of seconds")
_some_seconds = flag_type(Annotated[float, Field(gt=0, allow_inf_nan=False)], "seconds, above 0")
_key = flag_type(Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)], "a key")


def _folder(text: str) -> Path:
    if os.open not in os.supports_dir_fd:
        raise argparse.ArgumentTypeError("this system cannot keep links from leading out of it")
    if not text or not (folder := Path(text).expanduser()).is_dir():
        raise argparse.ArgumentTypeError(f"expected a folder that exists, not '{text}'")
    return folder.absolute()


_SETTINGS: dict[str, tuple[Any, str]] = {
    "served_model_name": (str, "NAME"),
    "allowed_origins": (flag_type(_Origin, "an origin like https://host"), "ORIGIN"),
    "allowed_local_media_path": (_folder, "FOLDER"),
    "allowed_media_domains": (flag_type(_Domain, "a host's name"), "DOMAIN"),
    "allowed_media_networks": (ipaddress.ip_network, "CIDR"),
    "max_request_bytes": (positive_int, "BYTES"),
    "total_request_bytes": (positive_int, "BYTES"),
    "media_timeout": (_seconds, "SECONDS"),
    "max_calls": (positive_int, "CALLS"),
    "call_timeout": (_some_seconds, "SECONDS"),
    "call_idle_timeout": (_some_seconds, "SECONDS"),
    "drain_timeout": (_seconds, "SECONDS"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model_tag", nargs="?", metavar="MODEL", help="the same as --model")
    add = parser.add_argument_group("service").add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=_port, default=8000, help="0 takes a free one (default: %(default)s)")
    add(
        "--api-key",
        type=_key,
        action="append",  # If it took several, a MODEL after it would become a key.
        metavar="KEY",
        help=f"clients must send it; repeat the flag for more (default: ${API_KEY_VARIABLE})",
    )
    add("--ssl-certfile", type=Path, metavar="FILE", help="serve HTTPS with this PEM certificate")
    add("--ssl-keyfile", type=Path, metavar="FILE", help="its key, unless that file has it too")
    add("--ssl-keyfile-password", metavar="PASSWORD", help="if the key is encrypted")
    for name, (kind, metavar) in _SETTINGS.items():
        flag, field = f"--{name.replace('_', '-')}", ServerSettings.model_fields[name]
        several: dict[str, Any] = {"nargs": "+", "action": "extend"}
        options = several if field.default == () else {"default": field.default}
        add(flag, type=kind, metavar=metavar, help=field.description, **options)
    add("--access-log", action="store_true", help="write a line for each request, with its id")
    add(
        "--response-style",
        choices=RESPONSE_STYLES,
        help="vllm-omni speaks unless told not to, and streams audio in delta.content",
    )
    parser.add_argument(
        "--stage-overrides",
        type=flag_type(_KeysByStage, """JSON like '{"0": {...}}'"""),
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
    from ..server.transport.tls import load_certificate

    if args.model_tag and args.model and args.model_tag != args.model:
        args.usage_error("give the model once, as MODEL or as --model")
    args.model = args.model or args.model_tag
    del args.trust_remote_code
    overrides = {
        (f"stage_{stage}_{key}" if stage.isdecimal() else f"{stage}_{key}"): value
        for stage, keys in args.stage_overrides.items()
        for key, value in keys.items()
    }
    settings = _settings(args)
    tls = load_certificate(args.ssl_certfile, args.ssl_keyfile, args.ssl_keyfile_password)
    _allow_many_connections()
    if args.executor != "inline":
        keep_no_large_blocks()
    with reserve(args.host, args.port) as sock:
        url = url_of(sock, tls is not None)
        if not settings.api_key and not is_loopback(sock):
            print(
                f"omni-runtime: warning: {url} is open to other machines and has no API key, so "
                f"anyone who reaches it can use it. Set --api-key or {API_KEY_VARIABLE}.",
                file=sys.stderr,
            )
        print(STARTING, file=sys.stderr)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
        with AsyncOmni.from_cli_args(args, **overrides | dict(args.set)) as omni:
            omni.warm_up()

            def announce() -> None:
                gc.freeze()  # A full collection over the libraries' objects would stall streams.
                print(f"Serving {server.service.model_names[0]} at {url}", flush=True)

            server = Server(omni, settings, sock, announce, tls)
            server.run()
    return 0


def _settings(args: argparse.Namespace) -> ServerSettings:
    given = {name: getattr(args, name) for name in ServerSettings.model_fields}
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
