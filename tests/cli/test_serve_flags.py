"""What `omni-runtime serve` makes of its flags."""

from contextlib import nullcontext
from ipaddress import ip_network
from unittest.mock import Mock

import pytest

from omni_runtime import ConfigError
from omni_runtime.cli import main
from omni_runtime.server.settings import ServerSettings


@pytest.fixture
def serve(monkeypatch):
    """Gives the engine's overrides and the server's settings."""
    seen = []

    def stop(omni, settings, *_):
        omni.warm_up.assert_called_once()
        seen.extend([omni.overrides, settings])
        raise ConfigError("far enough")

    def run(*flags):
        assert main(["serve", "--port", "0", "--executor", "inline", *flags]) == 1
        return seen

    def start(_, **overrides):
        return nullcontext(Mock(overrides=overrides))

    monkeypatch.setattr("omni_runtime.AsyncOmni.from_cli_args", start)
    monkeypatch.setattr("omni_runtime.server.transport.listener.Server", stop)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    for name in ("OMNI_RUNTIME_API_KEY", "VLLM_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    return run


def test_no_flags_give_the_default_settings(serve):
    assert serve() == [{}, ServerSettings()]


def test_each_flag_reaches_its_setting(serve, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = """--served-model-name a b --served-model-name c --allowed-origins HTTPS://App.test/ *
        --allowed-local-media-path . --allowed-media-domains *.cdn.test --media-timeout 1.5
        --allowed-media-networks 127.0.0.1/32 ::1 --max-request-bytes 5 --total-request-bytes 6
        --max-calls 2 --call-timeout 3 --call-idle-timeout 4
        --drain-timeout 0 --stage-overrides {"0":{"a":1,"b":[2]}} --set stage_0_a=3"""
    overrides, settings = serve(*flags.split(), "--api-key", " k\n")
    assert overrides == {"stage_0_a": 3, "stage_0_b": [2]}
    assert settings.model_dump(exclude_defaults=True) == {
        "served_model_name": ["a", "b", "c"],
        "api_key": ["k"],
        "allowed_origins": ["https://app.test", "*"],
        "allowed_local_media_path": tmp_path,
        "allowed_media_domains": ["*.cdn.test"],
        "allowed_media_networks": [ip_network("127.0.0.1/32"), ip_network("::1")],
        "max_request_bytes": 5,
        "total_request_bytes": 6,
        "media_timeout": 1.5,
        "max_calls": 2,
        "call_timeout": 3,
        "call_idle_timeout": 4,
        "drain_timeout": 0,
    }


def test_the_hearing_stage_goes_by_its_name(serve):
    flags = '--profiler-stages 0 hearing --stage-overrides {"hearing":{"a":1}}'
    overrides, settings = serve(*flags.split())
    assert (overrides, settings.profiler_stages) == ({"hearing_a": 1}, [0, "hearing"])


@pytest.mark.parametrize(
    ("flag", "values"),
    [
        ("--port", ["65536", "-1", "http"]),
        ("--api-key", ["", " "]),
        ("--allowed-origins", ["app.test", "https://app.test/page"]),
        ("--allowed-local-media-path", ["", "no/such/folder"]),
        ("--allowed-media-domains", ["https://cdn.test", "é.test", "*", "cdn.test\n"]),
        ("--max-request-bytes", ["0", "1.5", "64MB"]),
        ("--profiler-stages", ["ears"]),
        ("--media-timeout", ["-1", "nan", "inf"]),
        ("--stage-overrides", ["{", "[]", '{"first": {}}', '{"0": 1}']),
    ],
)
def test_a_wrong_value_is_named(serve, flag, values, capsys):
    for value in values:
        with pytest.raises(SystemExit):
            serve(f"{flag}={value}")
        error = capsys.readouterr().err
        assert f"{flag}: expected" in error and f"not '{value}'" in error
