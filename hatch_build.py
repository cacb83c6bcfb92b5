"""Bundles the console when the package is built.

An install from source goes on without it. A release does not: that is an sdist, or a wheel under PHASELINE_RELEASE=1.
"""

import hashlib
import os
import shutil
import subprocess
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class ConsoleHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        console = Path(self.root, "orchestrator", "console")
        stamp, digest = console / "dist" / "sources.sha256", _digest(console)
        if stamp.is_file() and stamp.read_text() == digest:  # As in an sdist, which therefore needs no Node.js.
            return
        shutil.rmtree(stamp.parent, ignore_errors=True)
        try:
            _bundle(console)
            stamp.write_text(digest)
        except (OSError, subprocess.SubprocessError) as error:
            if self.target_name == "sdist" or os.environ.get("PHASELINE_RELEASE"):
                raise RuntimeError(f"a release needs the console, which cannot be built: {error}") from error
            self.app.display_warning(f"Phaseline is built without its console: {error}")


def _bundle(console: Path) -> None:
    if (npm := shutil.which("npm")) is None:
        raise FileNotFoundError("there is no npm on PATH; install Node.js 20 or later")
    installed = console / "node_modules" / ".package-lock.json"
    if not installed.is_file() or installed.stat().st_mtime < (console / "package-lock.json").stat().st_mtime:
        subprocess.run([npm, "ci", "--ignore-scripts", "--omit=dev"], cwd=console, check=True, timeout=600)
    subprocess.run([npm, "run", "--silent", "build"], cwd=console, check=True, timeout=600)


def _digest(console: Path) -> str:
    sources = [console / "package-lock.json", console / "build.mjs", *(console / "src").rglob("*.*")]
    digest = hashlib.sha256()
    for path in sorted(each for each in sources if not each.name.endswith(".d.ts")):
        digest.update(path.relative_to(console).as_posix().encode() + path.read_bytes())
    return digest.hexdigest()
