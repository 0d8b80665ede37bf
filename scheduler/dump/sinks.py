"""Where dumps and kernels' prints go."""

import contextlib
import datetime
import itertools
import os
from pathlib import Path

from ...device.errors import DumpError
from ..files import replacing


class Sink:
    """Subclass it to send dumps elsewhere."""

    def write(self, name: str, data: bytes) -> None:
        """`name` is a relative path, with `/` between its parts."""
        raise NotImplementedError

    def print(self, text: str) -> None:
        print(text)


class MemorySink(Sink):
    def __init__(self) -> None:
        self.files: dict[str, bytes] = {}
        self.printed: list[str] = []

    def write(self, name: str, data: bytes) -> None:
        self.files[name] = data

    def print(self, text: str) -> None:
        self.printed.append(text)


class Folder(Sink):
    """A run's tensors go into a new subfolder, named for the time of its first."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.root, self.run = Path(path).absolute(), ""

    def write(self, name: str, data: bytes) -> None:
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            if not name.startswith("extra-info/"):
                name = f"{self._run_folder()}/{name}"
            (path := self.root / name).parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise DumpError(f"cannot write in {self.root}: {error.strerror}") from None
        with replacing(path, DumpError) as file:
            file.write(data)

    def _run_folder(self) -> str:
        now = datetime.datetime.now()
        for late in itertools.count():  # so that two runs in one second stay apart
            if self.run:
                break
            name = f"{now + datetime.timedelta(seconds=late):%Y%m%d%H%M%S}"
            with contextlib.suppress(FileExistsError):
                (self.root / name).mkdir()
                self.run = name
        return self.run
