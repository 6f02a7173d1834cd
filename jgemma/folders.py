"""Where jgemma keeps what it can make again."""

import contextlib
import os
from pathlib import Path


def cache_folder(name: str) -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "jgemma"
    with contextlib.suppress(OSError):  # Whoever writes to it finds out.
        home.mkdir(mode=0o700, parents=True, exist_ok=True)  # Some of what it holds is run.
    return home / name
