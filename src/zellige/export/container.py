"""The file that holds an export: a header, a manifest in JSON, and raw blobs.

    magic (16 bytes) | version (u32) | manifest bytes (u64) | blob bytes (u64) | SHA-256 | manifest | blobs

Numbers are little-endian. The checksum covers everything but itself. It finds damage, not forgery.
"""

import hashlib
import json
import os
import struct
from typing import Any

from zellige.errors import ZelligeError
from zellige.runtime.files import write_whole

FORMAT_VERSION = 1

_MAGIC = b"zellige export\r\n"
_HEADER = struct.Struct("<16sIQQ")
_START = _HEADER.size + hashlib.sha256().digest_size


class ExportError(ZelligeError, ValueError):
    """Something cannot be exported, or a file cannot be loaded here."""


class Blobs:
    """Byte strings laid end to end. The manifest names each by its offset and length."""

    def __init__(self) -> None:
        self.size_bytes = 0
        self.places: dict[bytes, list[int]] = {}

    def add(self, data: bytes) -> list[int]:
        if data not in self.places:
            self.places[data] = [self.size_bytes, len(data)]
            self.size_bytes += len(data)
        return self.places[data]


def blob(payload: memoryview, place: list[int]) -> memoryview:
    offset, length = place
    return payload[offset : offset + length]


def write(path: str | os.PathLike[str], manifest: dict[str, Any], blobs: Blobs) -> None:
    """The file appears whole or not at all."""
    text = json.dumps(manifest, separators=(",", ":")).encode()
    header = _HEADER.pack(_MAGIC, FORMAT_VERSION, len(text), blobs.size_bytes)
    digest = hashlib.sha256(header)
    for part in (text, *blobs.places):
        digest.update(part)
    write_whole(path, [header, digest.digest(), text, *blobs.places])


def read(path: str | os.PathLike[str]) -> tuple[dict[str, Any], memoryview]:
    """The manifest and the blobs."""
    with open(path, "rb") as file:
        head = file.read(_START)
        if not _MAGIC.startswith(head[: len(_MAGIC)]):
            raise ExportError(f"{path} is not a Zellige export: it does not begin as one")
        if len(head) < _START:
            raise ExportError(f"{path} is truncated: it ends within the header, after {len(head)} bytes")
        _, version, manifest_bytes, blob_bytes = _HEADER.unpack_from(head)
        if version != FORMAT_VERSION:
            message = f"{path} has format version {version}, and this Zellige reads version {FORMAT_VERSION}"
            raise ExportError(message, hint="upgrade Zellige" if version > FORMAT_VERSION else None)
        rest = memoryview(file.read())
    if (size := _START + len(rest)) != (stated := _START + manifest_bytes + blob_bytes):
        problem = "is truncated" if size < stated else "was altered"
        raise ExportError(f"{path} {problem}: it has {size} bytes, and its header says {stated}")
    digest = hashlib.sha256(head[: _HEADER.size])
    digest.update(rest)
    if digest.digest() != head[_HEADER.size :]:
        raise ExportError(f"{path} was altered after it was saved: its checksum does not match")
    return json.loads(bytes(rest[:manifest_bytes])), rest[manifest_bytes:]
