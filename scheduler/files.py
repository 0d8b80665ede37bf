"""Writing a file so that no reader ever finds half of one."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from ..device.errors import NpuError


@contextlib.contextmanager
def replacing(path: Path, failure: type[NpuError]) -> Iterator[BinaryIO]:
    """An older file stays until the new one is whole."""
    draft = path.parent / f".{uuid.uuid4().hex}.part"
    try:
        with draft.open("wb") as file:
            yield file
        os.replace(draft, path)
    except (OSError, UnicodeError) as error:
        raise failure(f"cannot write {path}: {getattr(error, 'strerror', error)}") from None
    finally:
        if os.path.exists(draft):
            draft.unlink()
