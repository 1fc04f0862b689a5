"""Text files as people save them: UTF-8, UTF-16 or UTF-32, with any line ends."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path

from .errors import InputError

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# Bytes that did not decode, and the controls that unmarked UTF-16 of other scripts turns into.
_NOT_TEXT = re.compile("[\0-\x06\ud800-\udfff]")


def read_lines(path: Path) -> Iterator[str]:
    """Lazily, each end as "\\n". Another encoding is an error, as a guess could change words."""
    with path.open("rb") as file:
        encoding = _encoding(file.read(4096))
    number = 0
    try:
        with path.open(encoding=encoding, errors="surrogateescape") as file:
            for number, line in enumerate(file, 1):
                if _NOT_TEXT.search(line):
                    fault = "holds a NUL character" if "\0" in line else "is not UTF-8 or UTF-16"
                    raise InputError(f"{path}, line {number}: it {fault}; save it as UTF-8 text")
                # Joined files have a mark at the start of each, and DOS tools one at the end.
                yield line.lstrip("\ufeff").rstrip("\x1a")
    except UnicodeError as error:
        raise InputError(f"{path} is cut off or damaged after line {number}: {error}") from error


def _encoding(head: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in the zero byte of each Latin letter, digit and space.
    even, odd = head[::2].count(0), head[1::2].count(0)
    if abs(even - odd) > max(len(head) / 4, 1):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"
