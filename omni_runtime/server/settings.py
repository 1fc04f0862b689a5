"""What `omni-runtime serve` may be told, beside the pipeline."""

from collections.abc import Sequence
from ipaddress import IPv4Network, IPv6Network
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

RESPONSE_STYLES = ("openai", "vllm-omni")
StageId = int | Literal["hearing"]


class ServerSettings(BaseModel, frozen=True, extra="forbid", use_attribute_docstrings=True):
    """Each is named after its flag, and what is said of it here is that flag's help."""

    served_model_name: Sequence[str] = ()
    """(default: the model's id)"""
    api_key: Sequence[str] = ()
    allowed_origins: Sequence[str] = ()
    """web pages that may call the server, such as https://app.example.com"""
    allowed_local_media_path: Path | None = None
    """clients may name the files under it (default: no files)"""
    allowed_media_domains: Sequence[str] = ()
    """fetch media only from these, such as example.com or *.example.com"""
    allowed_media_networks: Sequence[IPv4Network | IPv6Network] = ()
    """private networks that media may also be fetched from"""
    max_request_bytes: int = 64_000_000
    """for a body and the media that it names (default: %(default)s)"""
    total_request_bytes: int | None = None
    """for those of all requests; past it, they wait (default: 4 x --max-request-bytes)"""
    media_timeout: float = 30
    """to fetch all of a request's media (default: %(default)s)"""
    max_calls: int = 32
    """live calls at once; a further one is refused (default: %(default)s)"""
    call_timeout: float = 3600
    """the longest that a live call may last (default: %(default)s)"""
    call_idle_timeout: float = 600
    """a call ends if its client sends nothing for so long (default: %(default)s)"""
    drain_timeout: float = 25
    """for requests to finish after SIGTERM (default: %(default)s)"""
    access_log: bool = False
    response_style: str = "openai"
    enable_profiler: bool = False
    profiler_stages: Sequence[StageId] | None = None
