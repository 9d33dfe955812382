"""The disk cache of binaries and tuning results.

An entry is one file: a line with the format and a checksum, a line of JSON, then raw bytes. It is
written under a unique name and renamed, so it appears whole or not at all. The checksum covers the
entry's key too. Whatever cannot be read is a miss, and whatever cannot be written is dropped.
Past the size limit, the entries that were used longest ago go.
"""

import contextlib
import functools
import hashlib
import json
import os
import re
from glob import glob
from pathlib import Path
from typing import Any, NamedTuple

from zellige.errors import ArgumentError
from zellige.ir import Kernel, walk
from zellige.ir.printer import show
from zellige.runtime.backend import Backend, Binary, Caveats, Options

FORMAT_VERSION = 1
LINE_INFO = "--generate-line-info"
"""The one compile flag with which a binary, and so its key, holds source positions."""

_MAKERS = {"graph", "kernels", "language", "templates"}
_USERS = {"autotuner", "bench", "cli", "compat", "explain", "profiler", "torch_backend"}
_NOT_THE_COMPILER = {"__pycache__", *_MAKERS, *_USERS}
"""These only make IR or use binaries, and the IR is in the key."""

_KINDS = ("kernels", "tuning")
_ENTRY_NAME = re.compile(r"[0-9a-f]{64}(\.[0-9a-f]{16}\.part)?")
_DEFAULT_LIMIT_MIB = 1024
_TRIMS_PER_LIMIT = 16

_is_enabled = True


def enable_cache() -> None:
    """Read and write the disk cache, as is the default."""
    global _is_enabled
    _is_enabled = True


def disable_cache() -> None:
    """Neither read nor write the disk cache in this process."""
    global _is_enabled
    _is_enabled = False


def is_cache_enabled() -> bool:
    return _is_enabled


def folder() -> Path:
    if chosen := os.environ.get("ZELLIGE_CACHE_DIR"):
        return Path(chosen).expanduser()
    import platformdirs

    return platformdirs.user_cache_path("zellige")


def limit_bytes() -> int:
    text = os.environ.get("ZELLIGE_CACHE_LIMIT_MIB") or str(_DEFAULT_LIMIT_MIB)
    if not re.fullmatch(r"\d+(\.\d+)?", text):
        raise ArgumentError(f"ZELLIGE_CACHE_LIMIT_MIB: expected a number of MiB, got {text!r}")
    return int(float(text) * 2**20)


class Entry(NamedTuple):
    used_ns: int
    size_bytes: int
    path: Path


def entries() -> list[Entry]:
    """Our own files, drafts of killed writers included, the least recently used first."""
    found = []
    for path in (folder() / name for kind in _KINDS for name in glob(f"{kind}/*", root_dir=folder())):
        if _ENTRY_NAME.fullmatch(path.name):
            with contextlib.suppress(OSError):
                status = path.stat()
                found.append(Entry(status.st_mtime_ns, status.st_size, path))
    return sorted(found)


def allows(access: int) -> bool:
    """Whether this process has an `os.access` right wherever entries go, or would go."""
    paths = ((folder() / kind).absolute() for kind in _KINDS)
    nearest = (next(filter(os.path.exists, (path, *path.parents))) for path in paths)
    return all(os.access(path, access | os.X_OK) for path in nearest)


def trim(most_bytes: int) -> int:
    """Remove old entries until the rest fit in `most_bytes`. Returns how many went."""
    kept_bytes = removed = 0
    for entry in reversed(entries()):
        kept_bytes += max(entry.size_bytes, 1)
        if kept_bytes > most_bytes:
            with contextlib.suppress(OSError):
                entry.path.unlink()
                removed += 1
    return removed


def clear() -> int:
    return trim(0)


@functools.cache
def _compiler_digest() -> str:
    """A hash of Zellige's own sources. Contents, not dates, so that a reinstall keeps the cache."""
    root, digest = Path(__file__).parent.parent, hashlib.sha256()
    for parent, folders, files in os.walk(root):
        folders[:] = sorted(set(folders) - _NOT_THE_COMPILER)
        for path in (Path(parent, name) for name in sorted(files) if name.endswith(".py")):
            digest.update(path.relative_to(root).as_posix().encode() + b"\0" + path.read_bytes())
    return digest.hexdigest()


def key_of(*parts: object) -> str:
    """The key for values whose `repr` is the same in every process."""
    return hashlib.sha256(ascii((_compiler_digest(), parts)).encode()).hexdigest()


def _first_line(key: str, rest: bytes) -> bytes:
    return f"zellige {FORMAT_VERSION} {hashlib.sha256(key.encode() + rest).hexdigest()}".encode()


def read(kind: str, key: str) -> tuple[Any, bytes] | None:
    """The record and the bytes that `write` stored."""
    if not _is_enabled:
        return None
    path = folder() / kind / key
    try:
        first_line, _, rest = path.read_bytes().partition(b"\n")
    except OSError:
        return None
    if first_line != _first_line(key, rest):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    record, _, payload = rest.partition(b"\n")
    return json.loads(record), payload


def write(kind: str, key: str, record: object, payload: bytes = b"") -> None:
    if not _is_enabled:
        return
    rest = json.dumps(record).encode() + b"\n" + payload
    path = folder() / kind / key
    draft = path.with_name(f"{key}.{os.urandom(8).hex()}.part")
    with contextlib.suppress(OSError):
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            draft.write_bytes(_first_line(key, rest) + b"\n" + rest)
            os.replace(draft, path)
        finally:
            draft.unlink(missing_ok=True)
        # Listing a large folder costs more than a compilation. So a write does it only by chance,
        # in proportion to its size, and no process has to keep a count.
        if int.from_bytes(os.urandom(8)) % (limit_bytes() // _TRIMS_PER_LIMIT + 1) < len(rest):
            trim(limit_bytes())


def read_binary(key: str) -> Binary | None:
    if (entry := read("kernels", key)) is None:
        return None
    record, code = entry
    alignments, disjoint = (tuple((a, b) for a, b in record[name]) for name in ("alignments", "disjoint"))
    return Binary(code, record["source"], record["meta"], alignments, disjoint, tuple(record["notes"]))


def write_binary(key: str, binary: Binary) -> None:
    record = {name: getattr(binary, name) for name in ("source", "alignments", "disjoint", "notes")}
    write("kernels", key, {**record, "meta": dict(binary.meta)}, binary.code)


def compile_kernel(backend: Backend, kernel: Kernel, options: Options, caveats: Caveats) -> Binary:
    """`backend.compile`, unless its result is on disk."""
    if not _is_enabled or (fingerprint := backend.fingerprint) is None:
        return backend.compile(kernel, options, caveats)
    lines = [str(stmt.span) for stmt in walk.statements((kernel,) * (LINE_INFO in options.compile_flags))]
    key = key_of(fingerprint, show(kernel), options, sorted(caveats.unaligned), caveats.aliased, *lines)
    if (binary := read_binary(key)) is None:
        binary = backend.compile(kernel, options, caveats)
        write_binary(key, binary)
    return binary
