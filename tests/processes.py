"""Runs Python in child processes, for faults that need a process of their own."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
PRELUDE = "import os, sys\nimport numpy as np\nimport fusion as fx\n"


def start(script, *, under=(), prelude=PRELUDE, **environment):
    """`under` is a command that runs the interpreter."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return subprocess.Popen(
        [*under, sys.executable, "-c", prelude + script],
        env={**os.environ, "PYTHONPATH": path, **{name: str(value) for name, value in environment.items()}},
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(child, status=0):
    """The words that the child printed."""
    try:
        printed, errors = child.communicate(timeout=300)
    finally:
        child.kill()
    assert child.returncode == status, printed + errors
    return printed.split()


def python(script, **options):
    return finish(start(script, **options))
