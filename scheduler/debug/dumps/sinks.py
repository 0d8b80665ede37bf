"""Where dumps and kernels' prints go."""

import datetime
import itertools
import os
import re
from pathlib import Path

from ....device.errors import DumpError
from ...io.files import replacing

RUN = re.compile(r"\d{14}")
_PATIENCE_S = 10**5


class Sink:
    """Subclass it to send dumps elsewhere."""

    def begin(self) -> None:
        """Called once for each simulation that uses it."""

    def write(self, name: str, data: bytes) -> None:
        """`name` is a relative path, with `/` between its parts."""
        raise NotImplementedError

    def print(self, text: str) -> None:
        print(text)


class MemorySink(Sink):
    """It holds what the latest simulation dumped and printed."""

    def __init__(self) -> None:
        self.files: dict[str, bytes] = {}
        self.printed: list[str] = []

    def begin(self) -> None:
        self.files, self.printed = {}, []

    def write(self, name: str, data: bytes) -> None:
        self.files[name] = data

    def print(self, text: str) -> None:
        self.printed.append(text)


class Folder(Sink):
    """Each run has a subfolder, named for its time. Its faults, which lie apart, are no older."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.root, self._run = Path(path).absolute(), ""

    def begin(self) -> None:
        """Even a run that dumps nothing has one, or it would be taken for the run before."""
        now = datetime.datetime.now()
        self._make(self.root)
        latest = max(
            (each.name for each in self.root.iterdir() if RUN.fullmatch(each.name)), default=""
        )
        for late in itertools.count(1):
            name = f"{now + datetime.timedelta(seconds=late):%Y%m%d%H%M%S}"
            if (name > latest or late > _PATIENCE_S) and self._make(self.root / name):
                self._run = name
                return

    def write(self, name: str, data: bytes) -> None:
        if name.startswith("extra-info/"):
            stem, _, stamp = name.rpartition(".")
            path = self.root / f"{stem}.{max(stamp, f'{self._run}000')}"
        else:
            path = self.root / self._run / name
        self._make(path.parent)
        with replacing(path, DumpError) as file:
            file.write(data)

    def _make(self, folder: Path) -> bool:
        """Whether it is new."""
        try:
            folder.mkdir(parents=True)
        except OSError as error:
            if not folder.is_dir():
                raise DumpError(f"cannot write in {self.root}: {error.strerror}") from None
            return False
        return True
