"""Classes that a deploy file names by import path."""

import importlib.util
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from .errors import ConfigError, suggest


def import_class(class_path: str, base: type, folder: Path | None = None) -> Any:
    """The subclass that `module:Class` or `module.Class` names. The module may lie in `folder`."""
    module_name, _, class_name = class_path.rpartition(":" if ":" in class_path else ".")
    if not module_name:
        raise ConfigError(f"expected an import path like 'module:Class', not '{class_path}'")
    if folder is not None:
        _make_importable(module_name.partition(".")[0], folder)
    try:
        module = importlib.import_module(module_name)
    except Exception as error:  # Importing runs the user's own code.
        cause = f"{type(error).__name__}: {error}"
        raise ConfigError(f"cannot import '{module_name}': {cause}") from error
    classes: dict[str, Any] = {
        name: value
        for name, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, base) and value is not base
    }
    if class_name not in classes:
        hint = suggest(class_name, classes)
        raise ConfigError(f"'{module_name}' has no {base.__name__} subclass '{class_name}'; {hint}")
    if missing := sorted(classes[class_name].__abstractmethods__):
        raise ConfigError(f"'{class_path}' does not define {', '.join(missing)}")
    return classes[class_name]


def _make_importable(name: str, folder: Path) -> None:
    if (own := PathFinder.find_spec(name, [str(folder)])) is None:
        return
    if str(folder) not in sys.path:
        sys.path.append(str(folder))  # For good: the Ray host hands the path on to the actors.
    found = (importlib.util.find_spec(name) or own).origin
    if own.origin and found and Path(own.origin).resolve() != Path(found).resolve():
        raise ConfigError(f"{own.origin} is hidden by {found}; give it another name")
