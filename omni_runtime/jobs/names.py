"""From a row's id to the name of its files."""

import hashlib
import re
import unicodedata

_MAX_STEM_BYTES = 120


class Stems:
    """Each is inside the folder, and is no other row's on any file system."""

    def __init__(self) -> None:
        self._by_id: dict[str, str] = {}
        self._taken: set[str] = set()

    def keep(self, row_id: str, stem: str) -> None:
        self._by_id[row_id] = stem
        self._taken.add(_folded(stem))

    def of(self, row_id: str) -> str:
        if row_id not in self._by_id:
            stem = _safe_stem(row_id)
            while _folded(stem) in self._taken:
                stem += _hash_suffix(row_id)
            self.keep(row_id, stem)
        return self._by_id[row_id]


def _folded(stem: str) -> str:
    return unicodedata.normalize("NFC", stem.casefold())


def _safe_stem(row_id: str) -> str:
    kept = (c if c in " ._-" or unicodedata.category(c)[0] in "LMN" else "_" for c in row_id)
    stem = re.sub(r"^[ .-]", "_", "".join(kept)).encode()[:_MAX_STEM_BYTES].decode(errors="ignore")
    return stem if stem == row_id else stem + _hash_suffix(row_id)


def _hash_suffix(row_id: str) -> str:
    return "-" + hashlib.sha256(row_id.encode(errors="surrogatepass")).hexdigest()[:10]
