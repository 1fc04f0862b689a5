"""The GPU tests, then MiniCPM-o 4.5 at real size. It needs no Ray, no install and no download.

python tests/gpu/check.py [--tiny]
"""

import argparse
import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PACKAGES = {
    "omni_runtime": "omni_runtime",
    "omni_stages": "stages",
    "omni_deploy_configs": "deploy_configs",
}
NEEDED = (
    "torch torchvision transformers pydantic yaml psutil msgpack PIL jinja2 onnx onnxruntime pytest"
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a tiny model, for a CPU too")
    args = parser.parse_args()
    if missing := [name for name in NEEDED.split() if importlib.util.find_spec(name) is None]:
        sys.exit(f"This Python lacks {', '.join(missing)}.")
    import torch

    if not (args.tiny or torch.cuda.is_available()):
        sys.exit(f"torch {torch.__version__} sees no GPU. Add --tiny to run on the CPU.")
    tests = sorted(map(str, ROOT.glob("tests/gpu/test_*.py")))
    commands = {
        # The suite's own fixtures need the media libraries.
        "tests": ["-m", "pytest", "-q", "-rs", "--noconftest", "-p", "no:cacheprovider", *tests],
        "benchmark": ["tests/gpu/time_minicpmo.py", *["--tiny"] * args.tiny],
    }
    with tempfile.TemporaryDirectory() as folder:
        for package, source in PACKAGES.items():
            Path(folder, package).symlink_to(ROOT / source)
        path = os.pathsep.join(
            filter(None, [folder, str(ROOT / "tests/support"), os.environ.get("PYTHONPATH")])
        )
        env = os.environ | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
        failed = [
            name
            for name, command in commands.items()
            if subprocess.run([sys.executable, *command], cwd=ROOT, env=env).returncode
        ]
    if failed:
        sys.exit(f"Failed: {' and '.join(failed)}.")
    print("Passed." if torch.cuda.is_available() else "Passed on the CPU. No GPU was used.")


if __name__ == "__main__":
    main()
