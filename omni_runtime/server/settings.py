"""What `omni-runtime serve` may be told, beside the pipeline."""

from collections.abc import Sequence
from dataclasses import dataclass
from ipaddress import IPv4Network, IPv6Network
from pathlib import Path

RESPONSE_STYLES = ("openai", "vllm-omni")


@dataclass(frozen=True)
class ServerSettings:
    """Each is named after its flag."""

    served_model_name: Sequence[str] = ()
    api_key: Sequence[str] = ()
    allowed_origins: Sequence[str] = ()
    allowed_local_media_path: Path | None = None
    allowed_media_domains: Sequence[str] = ()
    allowed_media_networks: Sequence[IPv4Network | IPv6Network] = ()
    max_request_bytes: int = 64_000_000
    total_request_bytes: int | None = None
    """By default, room for four of the largest."""
    media_timeout: float = 30
    drain_timeout: float = 25
    response_style: str = "openai"
    enable_profiler: bool = False
    profiler_stages: Sequence[int] | None = None
