"""YAML as people expect it to be read."""

import re
from typing import Any

import yaml

# PyYAML follows YAML 1.1, in which 1e-3 and 2e9 are strings.
_EXPONENT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")
_TEXT_KEYS = ("env", "stop", "bad_words", "name", "process", "voice", "model", "base_config")


def _keep_as_text(node: yaml.Node) -> None:
    if isinstance(node, yaml.ScalarNode):
        node.tag = "tag:yaml.org,2002:str" if _EXPONENT.match(node.value) else node.tag
    else:
        for child in node.value:
            _keep_as_text(child[1] if isinstance(child, tuple) else child)


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """PyYAML alone would keep the last of two equal keys and say nothing."""
        seen = set()
        for key, value in node.value:
            if str(key.value) in _TEXT_KEYS:
                _keep_as_text(value)
            if str(key.value) in seen:
                problem = f"duplicate key '{key.value}'"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT, list("-+.0123456789"))


def parse_yaml(text: str) -> Any:
    return yaml.load(text, _Loader)


def describe(error: Exception) -> str:
    """In one line."""
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        return " ".join(str(error).split())
    mark, problem = error.problem_mark, error.problem or ""
    if r"'\t'" in problem:
        problem = "YAML allows no tab here; use spaces"
    hidden = "\N{NO-BREAK SPACE}" in (mark.buffer or "")
    hint = "; the file has no-break spaces, which YAML does not count as spaces" * hidden
    return f"{problem}, at line {mark.line + 1}, column {mark.column + 1}{hint}"
