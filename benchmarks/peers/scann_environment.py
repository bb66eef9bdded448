"""ScaNN has no build for the Python versions that netjoin supports, so it runs in a virtual environment of its own."""

import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

INTERPRETER_NAMES = ("python3.13", "python3.12")


def find_interpreter() -> str:
    """A version manager's shim can be on PATH and yet fail to run, so each candidate is started."""
    for name in INTERPRETER_NAMES:
        if shutil.which(name) and subprocess.run([name, "--version"], capture_output=True).returncode == 0:
            return name
    raise RuntimeError(
        f"ScaNN needs {' or '.join(INTERPRETER_NAMES)}, and PATH has no working one. "
        "Pass --scann-python PATH, or omit scann from --peers."
    )


def ensure_scann_environment(directory: Path, interpreter: str | None) -> Path:
    """Create the environment in `directory` unless it is complete, and return its Python executable."""
    python, marker = directory / "bin" / "python", directory / "complete"
    if not marker.exists():
        interpreter = interpreter or find_interpreter()
        print(f"Installing ScaNN in {directory}", file=sys.stderr)
        subprocess.run([interpreter, "-m", "venv", "--clear", directory], check=True)
        # ScaNN's time includes Parquet I/O, so it gets the same PyArrow as the other peers.
        packages = ["scann", f"pyarrow=={version('pyarrow')}"]
        subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True, stdout=sys.stderr)
        marker.touch()
    return python
