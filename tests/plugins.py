"""Builds plugins for tests."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SUFFIX = {"darwin": "dylib", "win32": "dll"}.get(sys.platform, "so")


def build(folder, name, source="tests/mock_plugin.c", **macros):
    """Builds the plugin `name` into `folder`, and returns its path."""
    path = Path(folder, f"libeinstream_{name}.{SUFFIX}").absolute()
    path.parent.mkdir(exist_ok=True)
    flags = [f"-D{key}={value}" for key, value in {"NAME": f'"{name}"', **macros}.items()]
    line = [os.environ.get("CC", "cc"), "-O3", "-shared", "-fPIC", f"-I{ROOT / 'plugins'}", *flags]
    subprocess.run([*line, ROOT / source, "-o", path, "-lm"], check=True)
    return path
