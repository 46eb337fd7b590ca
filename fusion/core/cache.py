"""The disk cache of compiled kernels.

It is disposable: any entry that is missing, damaged or cannot be written only costs a compile. An entry is a
SHA-256 of its key and payload followed by the payload, and appears by rename, so no reader sees half of one.
"""

import contextlib
import functools
import hashlib
import os
import re
import stat
import threading
from pathlib import Path

import platformdirs

from fusion.core.version import VERSION

_DEFAULT_LIMIT = 256 << 20
_OUR_NAMES = re.compile(r"[0-9a-f]{64}\.(kernel|[0-9]+\.[0-9]+\.partial)")
_DIGEST_BYTES = 32
# Listing the folder costs about as much as loading a kernel, so it is trimmed once per this share of the limit.
_TRIM_EVERY = 1 / 16
_written_since_trim: int | None = None


def folder() -> Path:
    """Where entries are kept."""
    if chosen := os.environ.get("FUSION_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(platformdirs.user_cache_dir("fusion-jit", appauthor=False))


def size_limit() -> int:
    """The most bytes that entries may take."""
    text = os.environ.get("FUSION_CACHE_BYTES", "")
    if text and not text.isdecimal():
        raise ValueError(f"FUSION_CACHE_BYTES must be a whole number of bytes, not {text!r}")
    return int(text) if text else _DEFAULT_LIMIT


@functools.cache
def source_fingerprint(package_file: str) -> str:
    """A digest of the code generator in that file's folder and of `core`, so that editing either misses the cache."""
    digest = hashlib.sha256(VERSION.encode())
    for root in (Path(package_file).parent, Path(__file__).parent):
        for path in sorted([*root.rglob("*.py"), *root.rglob("*.cl")]):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def load(key: str) -> bytes | None:
    """The payload stored under `key`, if it is whole and nobody else could have written it."""
    path = _path(key)
    try:
        with path.open("rb") as file:
            if not _is_private(os.fstat(file.fileno())):
                return None
            content = file.read()
    except OSError:
        return None
    payload = content[_DIGEST_BYTES:]
    if content[:_DIGEST_BYTES] != _digest(key, payload):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # the oldest are evicted first
    return payload


def store(key: str, payload: bytes) -> None:
    """Keep `payload` under `key`, if the disk allows."""
    global _written_since_trim
    path, limit = _path(key), size_limit()
    partial = path.with_suffix(f".{os.getpid()}.{threading.get_ident()}.partial")
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(_digest(key, payload) + payload)
        partial.replace(path)
    except OSError:
        _remove(partial)
        return
    if _written_since_trim is None or _written_since_trim + len(payload) > limit * _TRIM_EVERY:
        _trim(int(limit * (1 - _TRIM_EVERY)))
        _written_since_trim = 0
    else:
        _written_since_trim += len(payload)


def entries() -> list[tuple[Path, os.stat_result]]:
    """Our files in the folder, least recently used first. Other files there are never touched."""
    found = []
    with contextlib.suppress(OSError):
        for path in folder().iterdir():
            if _OUR_NAMES.fullmatch(path.name):
                with contextlib.suppress(OSError):
                    found.append((path, path.stat()))
    return sorted(found, key=lambda entry: entry[1].st_mtime)


def clear() -> None:
    """Remove every entry."""
    for path, _ in entries():
        _remove(path)


def _trim(limit: int) -> None:
    found = entries()
    total = sum(status.st_size for _, status in found)
    for path, status in found:
        if total <= limit:
            break
        _remove(path)
        total -= status.st_size


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def _path(key: str) -> Path:
    return folder() / f"{hashlib.sha256(key.encode()).hexdigest()}.kernel"


def _digest(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def _is_private(status: os.stat_result) -> bool:
    """Entries are machine code that we run, so one that another user could have written is ignored."""
    if not hasattr(os, "geteuid"):
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
