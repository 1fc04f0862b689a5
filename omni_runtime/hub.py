"""Model files, from a folder or from the Hugging Face hub, which is asked only for what is new."""

import json
import os
import re
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub as hf  # Its parts load when they are first used.

from .errors import ConfigError, reading
from .threads import in_background

Agree = Callable[[str, str], str]
"""Takes a key and a commit, and returns the first commit that any stage offered for that key."""

_ANSWER_TIMEOUT_S = 15.0
_PARALLEL_DOWNLOADS = 8
_COMMIT = re.compile("[0-9a-f]{40}")
# A model loads without these, but then stops or tokenises wrongly.
_DECISIVE = ("generation_config.json", "tokenizer_config.json")


class _Stopwatch:
    """Runs while any thread is inside it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._inside, self._total, self._last_read = 0, 0.0, 0.0

    def seconds(self, entering: int = 0) -> float:
        with self._lock:
            now = time.monotonic()
            self._total += now - self._last_read if self._inside else 0
            self._inside, self._last_read = self._inside + entering, now
            return self._total


_downloading = _Stopwatch()


def download_seconds() -> float:
    """How long this process has waited for the hub so far."""
    return _downloading.seconds()


def new_agreement() -> Agree:
    """For the stages of one process."""
    commits: dict[str, str] = {}
    return commits.setdefault


def use_token_if_none(token: str) -> None:
    """A token that this machine has, in a variable or from a login, is kept."""
    if not os.environ.get("HF_TOKEN") and hf.get_token() is None:
        os.environ["HF_TOKEN"] = token


class Repository:
    """A folder, or one commit of a hub repository: the one that the cache has for `revision`."""

    def __init__(self, name: str, revision: str | None = None, agree: Agree | None = None) -> None:
        self.name, self.is_folder = name, Path(name).is_dir()
        self._revision, self._agree = revision or "main", agree or new_agreement()
        if self.is_folder and self._revision != "main":
            raise ConfigError(f"'{name}' is a folder, so it has no revision; leave that key out")

    def has(self, name: str) -> bool:
        return (self._folder / name).is_file() or (not self.is_folder and name in self._names)

    def is_at_hand(self, name: str) -> bool:
        """Whether the file can be had without the hub."""
        if self.is_folder:
            return self.has(name)
        return self._cached_commit() is not None and (self._folder / name).is_file()

    def file(self, name: str) -> Path:
        return self.folder_with([name]) / name

    def folder_with(self, names: Iterable[str]) -> Path:
        """The model's folder, once it holds all of these files."""
        if missing := [name for name in names if not (self._folder / name).is_file()]:
            if self.is_folder:
                raise ConfigError(f"the folder '{self.name}' has no {missing[0]}")
            if lacking := set(missing) - set(self._stored_names() or missing):
                raise ConfigError(f"'{self.name}' has no {min(lacking)}")
            self._download(self._folder.name, missing)
        return self._folder

    def folder(self, patterns: list[str]) -> Path:
        """The model's folder, once it holds the files that match. A `*` stays in one directory."""
        if self.is_folder:
            return self._folder
        return self.folder_with(
            name
            for name in self._names
            if any(fnmatchcase(name, p) and name.count("/") == p.count("/") for p in patterns)
        )

    def item(self, names: list[str]) -> list[Path]:
        """Files that belong together, in a collection whose items are independent.

        Each item has its own commit, so one that was added to the collection later is found, and
        those that were cached earlier are kept.
        """
        if self.is_folder or self._revision != "main":
            return [self.folder_with(names) / name for name in names]
        cached = sorted(self._snapshots.glob("*"), key=lambda path: -path.stat().st_mtime)
        current = self._cached_commit()
        cached.sort(key=lambda path: path.name != current)
        whole = (path.name for path in cached if all((path / name).is_file() for name in names))
        commit = next(whole, None) or self._hub_commit(self._revision)
        self._download(commit, names)  # First, so that no commit is kept for a name that is wrong.
        commit = self._agree(f"{self.name}/{names[0]}", commit)
        self._download(commit, names)
        self._cache_if_first(commit)
        return [self._snapshots / commit / name for name in names]

    @cached_property
    def _snapshots(self) -> Path:
        from huggingface_hub import constants
        from huggingface_hub.file_download import repo_folder_name

        try:
            own = repo_folder_name(repo_id=self.name, repo_type="model")
        except ValueError:
            problem = f"'{self.name}' is not a folder, nor a hub id such as 'owner/name'"
            raise ConfigError(problem) from None
        return Path(constants.HF_HUB_CACHE).expanduser().absolute() / own / "snapshots"

    @property
    def _ref(self) -> Path:
        return self._snapshots.with_name("refs") / self._revision

    def _cached_commit(self) -> str | None:
        if _COMMIT.fullmatch(self._revision):
            return self._revision
        with suppress(OSError):
            if _COMMIT.fullmatch(commit := self._ref.read_text("ascii").strip()):
                return commit
        return None

    def _cache_if_first(self, commit: str) -> None:
        if self._cached_commit() is None:
            with suppress(OSError):  # A cache that is read-only may still hold the files.
                self._ref.parent.mkdir(parents=True, exist_ok=True)
                draft = self._snapshots.with_name(f"{uuid.uuid4().hex}.tmp")
                draft.write_text(commit, "ascii")
                draft.replace(self._ref)  # In one step, as other stages are reading it.

    @cached_property
    def _folder(self) -> Path:
        if self.is_folder:
            return Path(self.name)
        commit = self._cached_commit() or self._hub_commit(self._revision)
        commit = self._agree(f"{self.name}@{self._revision}", commit)
        self._cache_if_first(commit)
        return self._snapshots / commit

    def _stored_names(self) -> list[str] | None:
        from huggingface_hub.errors import CachedRepoTreeNotFoundError

        with suppress(CachedRepoTreeNotFoundError):
            return [f.path for f in hf.get_cached_repo_tree(self.name, revision=self._folder.name)]
        return None

    @cached_property
    def _names(self) -> list[str]:
        """All the commit's files. Only this list tells one that it lacks from one not yet here."""
        if names := self._stored_names():
            return names
        commit = self._folder.name

        def fetch_list() -> list[str]:
            hf.snapshot_download(  # It stores the list for the next start.
                self.name, revision=commit, allow_patterns="config.json", tqdm_class=_slow_only()
            )
            return hf.HfApi().list_repo_files(self.name, revision=commit)

        try:
            self._hub_commit(commit)
            with self._hub_call():  # The hub's client takes no time-out for this question.
                return in_background(fetch_list).result(4 * _ANSWER_TIMEOUT_S)
        except ConfigError:
            # transformers caches no list, but it does note each file that it did not find.
            absent = self._snapshots.with_name(".no_exist") / commit
            if not all((self._folder / n).is_file() or (absent / n).exists() for n in _DECISIVE):
                raise
            files = filter(Path.is_file, self._folder.rglob("*"))
            return [path.relative_to(self._folder).as_posix() for path in files]

    def _hub_commit(self, revision: str) -> str:
        with self._hub_call():
            info = hf.HfApi().model_info(self.name, revision=revision, timeout=_ANSWER_TIMEOUT_S)
            if not _COMMIT.fullmatch(commit := info.sha or ""):
                raise ValueError("its answer names no commit")
            return commit

    def _download(self, commit: str, names: list[str]) -> None:
        def fetch(name: str) -> None:
            hf.hf_hub_download(self.name, name, revision=commit, tqdm_class=_slow_only())

        if missing := [name for name in names if not (self._snapshots / commit / name).is_file()]:
            self._hub_commit(commit)  # A download would try a silent hub for many minutes.
            with self._hub_call(), ThreadPoolExecutor(_PARALLEL_DOWNLOADS, "download") as pool:
                list(pool.map(fetch, missing))

    @contextmanager
    def _hub_call(self) -> Iterator[None]:
        _downloading.seconds(entering=1)
        try:
            yield
        except Exception as error:  # The hub's client, and those under it, raise unrelated types.
            raise ConfigError(
                f"'{self.name}' is not a folder, and could not be fetched from the hub: "
                f"{self._explain(error)}"
            ) from None  # The client's own error may quote the token.
        finally:
            _downloading.seconds(entering=-1)

    def _explain(self, error: Exception) -> str:
        from huggingface_hub.errors import RevisionNotFoundError

        cause = re.sub(r"Bearer .*", "Bearer ...", " ".join(str(error).split()))
        # By name, as the HTTP library is the client's own choice.
        if any(re.search("Timeout|NetworkError", kind.__name__) for kind in type(error).__mro__):
            return (
                f"the hub does not answer ({cause or 'timed out'}), and the cache lacks some of "
                "the files. Check the network and HF_ENDPOINT, or give a folder with the model"
            )
        if isinstance(error, RevisionNotFoundError):
            if (cached := self._cached_commit()) in (None, self._revision):
                return f"it has no revision '{self._revision}'"
            return (
                f"the cached commit {cached} is gone from it. To move to the newest, run "
                f"`hf download {self.name} config.json --revision {self._revision}`"
            )
        return cause


def _slow_only() -> Any:
    from huggingface_hub.utils import tqdm

    class SlowOnlyBar(tqdm):
        """Shows a long download, and stays silent for the small files."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"delay": 3, "mininterval": 3})

    return SlowOnlyBar


def read_json(path: Path) -> dict[str, Any]:
    """A model's JSON file; empty if there is none."""
    with reading(path, (OSError, ValueError)):
        content = json.loads(path.read_bytes()) if path.exists() else {}
    if not isinstance(content, dict):
        raise ConfigError(f"{path} must hold a JSON object, not {type(content).__name__}")
    return content
