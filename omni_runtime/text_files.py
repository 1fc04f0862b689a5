"""Text files as people save them: UTF-8, or what a byte order mark says, with any line ends."""

import codecs
import json
import re
from collections.abc import Iterator
from pathlib import Path

from .errors import InputError

_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
# Bytes that did not decode, and the controls that unmarked UTF-16 turns into.
_NOT_TEXT = re.compile("[\0-\x06\ud800-\udfff]")
_HAS_NUL = "it holds a NUL character, as UTF-16 without a byte order mark does"


def read_lines(path: Path, begins_with_ascii: bool = False) -> Iterator[str]:
    """Lazily, each end as "\\n". Another encoding is an error, as a guess could change words.

    A format that `begins_with_ascii` needs no mark: that character's zero bytes name the encoding.
    This is YAML's rule (1.2, section 5.2), and JSON's.
    """
    with path.open("rb") as file:
        head = file.read(4)
    is_stated = begins_with_ascii or head.startswith(_MARKS)
    encoding, number = json.detect_encoding(head) if is_stated else "utf-8", 0
    try:
        with path.open(encoding=encoding, errors="surrogateescape") as file:
            for number, line in enumerate(file, 1):
                if _NOT_TEXT.search(line):
                    fault = _HAS_NUL if "\0" in line else "it is not UTF-8"
                    raise InputError(f"{path}, line {number}: {fault}; save it as UTF-8 text")
                # Joined files have a mark at the start of each, and DOS tools one at the end.
                yield line.lstrip("\ufeff").rstrip("\x1a")
    except UnicodeError as error:
        raise InputError(f"{path} is cut off or damaged after line {number}: {error}") from error
