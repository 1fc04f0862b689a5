"""Files of prompts and deploy files, as people save them."""

import json

import pytest

from omni_runtime.deploy.layers import file_layers
from omni_runtime.jobs.rows import file_rows

WIDE = ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]
MARK = "\N{ZERO WIDTH NO-BREAK SPACE}"


@pytest.mark.parametrize(
    ("mark", "encoding"), [("", "utf-8"), *((MARK, e) for e in ["utf-8", *WIDE])]
)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_prompts(tmp_path, mark, encoding, newline):
    prompts = ["Où est le café?", "a\N{LINE SEPARATOR}b 你好 🙂"]
    as_json = [json.dumps({"text": prompt}, ensure_ascii=False) for prompt in prompts]
    for name, lines in (("p.txt", prompts), ("p.jsonl", as_json), ("p", as_json)):
        text = mark + newline.join(["", lines[0], " ", lines[1]])
        (tmp_path / name).write_bytes(text.encode(encoding))
        rows = [(row.id, row.place, row.fields["text"]) for row in file_rows(tmp_path / name)]
        assert rows == [("000001", "line 2", prompts[0]), ("000002", "line 4", prompts[1])]


@pytest.mark.parametrize("encoding", ["utf-8", *WIDE])
@pytest.mark.parametrize(
    "start", ["", MARK, MARK * 2, "\r\n", "#" + "一个声音" * 600 + "\n"], ids=len
)
def test_a_deploy_file_needs_no_mark(tmp_path, encoding, start):
    text = f"{start}voice: café\r\n{MARK}dtype: half\r\n\x1a"
    (tmp_path / "a.yaml").write_bytes(text.encode(encoding))
    assert file_layers(tmp_path / "a.yaml")[0].top == {"voice": "café", "dtype": "half"}
