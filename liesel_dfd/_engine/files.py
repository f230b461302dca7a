"""Writing a file so that it is either whole or as it was."""

import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO


def writable(path: str | os.PathLike[str]) -> Path:
    """The file that a path means, if it can be written."""
    file = Path(path).expanduser().resolve()
    if file.exists() and not (file.is_file() and os.access(file, os.W_OK)):
        kind = IsADirectoryError if file.is_dir() else PermissionError
        raise kind(f"Cannot write {file}: it is a folder or a protected file. Choose another name.")
    try:
        tempfile.TemporaryFile(dir=file.parent).close()
    except OSError as error:
        raise type(error)(
            f"Cannot write {file}: {error.strerror}. Choose a folder that exists and is writable."
        ) from None
    return file


@contextmanager
def replacing(file: Path) -> Iterator[IO[bytes]]:
    """A stream whose content takes the file's place once all of it is on disk."""
    draft = file.with_name(f"{file.name[:50]}.{uuid.uuid4().hex[:8]}.part")
    try:
        with draft.open("wb") as stream:
            if file.exists():
                draft.chmod(file.stat().st_mode)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)
