"""Writing a user's file so that a failure loses nothing, and only its content changes."""

import contextlib
import functools
import os
import shutil
from collections.abc import Iterable
from pathlib import Path


def write_whole(path: str | os.PathLike[str], parts: Iterable[bytes]) -> None:
    """The file has its old content or the new. It keeps its owner and permissions, and links lead to it."""
    if os.path.exists(path) and not os.path.isfile(path):  # A pipe or a device must not be replaced.
        with open(path, "wb") as file:
            file.writelines(parts)
        return
    target = Path(os.path.realpath(path))
    old = target.stat() if os.path.lexists(target) else None
    if old:
        os.close(os.open(target, os.O_WRONLY))  # Renaming would overwrite a read-only file.
    draft = target.with_name(f".{os.urandom(8).hex()}.part")
    try:
        with open(draft, "xb", opener=functools.partial(os.open, mode=0o600 if old else 0o666)) as file:
            if old:
                _inherit(target, old, draft)
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _inherit(source: Path, old: os.stat_result, draft: Path) -> None:
    for owner in (-1, old.st_gid), (old.st_uid, -1):
        with contextlib.suppress(OSError):
            os.chown(draft, *owner)
    shutil.copystat(source, draft)
    if draft.stat().st_gid != old.st_gid:  # Another group must not get this one's rights.
        draft.chmod(old.st_mode & 0o707)
