"""Where dumps and kernels' prints go."""

import datetime
import itertools
import os
import re
from pathlib import Path

from ....device.errors import DumpError
from ...io.files import replacing

RUN_FOLDER = re.compile(r"\d{14}")
"""The name of one run's subfolder: its real time, as YYYYmmddHHMMSS."""
_MAX_SECONDS_AHEAD = 10**5
"""How far a run's name may be moved into the future so that it sorts after the existing runs."""


class Sink:
    """Receives dump files and kernels' prints. Subclass it to send them somewhere of your own.

    If a method raises, the dumping stops, and `DumpError` is raised when the run ends.
    """

    def begin(self) -> None:
        """Prepare for a run. Each simulation that uses the sink calls this once, first."""

    def write(self, name: str, data: bytes) -> None:
        """Store one dump file. A subclass must override this.

        Args:
            name: The file's relative path, with `/` between its parts.
            data: The whole contents of the file.

        Raises:
            NotImplementedError: The subclass does not override this method.
        """
        raise NotImplementedError

    def print(self, text: str) -> None:
        """Show what a kernel printed. By default it goes to standard output.

        Args:
            text: The text, to which the default adds a newline.
        """
        print(text)


class MemorySink(Sink):
    """A sink that keeps in memory what the latest simulation dumped and printed.

    Pass it to `read_dumps`, `compare_dumps` or `rerun` in place of a folder.

    Attributes:
        files: The contents of each dump file, by its relative path.
        printed: The texts that kernels printed, in order.
    """

    def __init__(self) -> None:
        self.files: dict[str, bytes] = {}
        self.printed: list[str] = []

    def begin(self) -> None:
        """Forget the files and prints of the simulation before."""
        self.files = {}
        self.printed = []

    def write(self, name: str, data: bytes) -> None:
        """Keep one dump file in `files`.

        Args:
            name: The file's relative path, with `/` between its parts.
            data: The whole contents of the file.
        """
        self.files[name] = data

    def print(self, text: str) -> None:
        """Append what a kernel printed to `printed`, and show nothing.

        Args:
            text: The text that the kernel printed.
        """
        self.printed.append(text)


class Folder(Sink):
    """A sink that writes each run's files into a subfolder, which is named for the run's time.

    The exception dumps of all runs share "extra-info". Their timestamps are never earlier than the
    name of their run, which is how a reader tells the runs apart.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.root = Path(path).absolute()
        self._run = ""

    def begin(self) -> None:
        """Make the run's subfolder, even if it stays empty: readers take the latest subfolder."""
        now = datetime.datetime.now()
        self._make_folder(self.root)
        runs = (each.name for each in self.root.iterdir() if RUN_FOLDER.fullmatch(each.name))
        latest = max(runs, default="")
        for seconds in itertools.count(1):
            name = f"{now + datetime.timedelta(seconds=seconds):%Y%m%d%H%M%S}"
            is_late_enough = name > latest or seconds > _MAX_SECONDS_AHEAD
            if is_late_enough and self._make_folder(self.root / name):
                self._run = name
                return

    def write(self, name: str, data: bytes) -> None:
        if name.startswith("extra-info/"):
            stem, _, timestamp = name.rpartition(".")
            path = self.root / f"{stem}.{max(timestamp, f'{self._run}000')}"
        else:
            path = self.root / self._run / name
        self._make_folder(path.parent)
        with replacing(path, DumpError) as file:
            file.write(data)

    def _make_folder(self, folder: Path) -> bool:
        """Make a folder and its parents. Return False if it exists already."""
        try:
            folder.mkdir(parents=True)
        except OSError as error:
            if not folder.is_dir():
                raise DumpError(f"cannot write in {self.root}: {error.strerror}") from None
            return False
        return True
