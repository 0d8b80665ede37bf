"""A host process."""

from threading import get_ident

from ...device.slots import Slots
from ..trace.recorder import Recorder
from .driver import NO_LOOP
from .strand import Strand


class Process:
    """One host CPU with its event loop. Its slots hold its captures and a front end's state."""

    def __init__(self, recorder: Recorder) -> None:
        self.main_thread = get_ident()
        self.driver = NO_LOOP
        self.strand = Strand("host", self, recorder)
        """The strand that is running on the main thread."""
        self.slots = Slots()
