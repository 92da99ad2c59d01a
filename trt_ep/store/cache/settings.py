"""Where the cache is, and how large it may grow."""

from __future__ import annotations

import os
from pathlib import Path

import platformdirs

from trt_ep.spec.units import parse_size


def cache_folder(given: str | os.PathLike[str] | None = None) -> Path:
    """Returns the cache's full path. Raises ValueError if that needs a home or current folder that is missing."""
    try:
        chosen = given or os.environ.get("TRT_EP_CACHE_DIR")
        chosen = chosen or platformdirs.user_cache_dir("trt_ep", appauthor=False)
        return Path(os.path.abspath(Path(chosen).expanduser()))
    except RuntimeError:
        problem = "this user has no home folder"
    except FileNotFoundError:
        problem = "the current folder has been deleted"
    raise ValueError(f"There is no cache, since {problem}. Set TRT_EP_CACHE_DIR to a folder's full path.")


def size_limit() -> int:
    """Returns the most bytes that the cache may hold, from TRT_EP_CACHE_SIZE. Raises ValueError."""
    try:
        return parse_size(os.environ.get("TRT_EP_CACHE_SIZE") or "20GB")
    except ValueError as error:
        raise ValueError(f"TRT_EP_CACHE_SIZE: {error}") from None
