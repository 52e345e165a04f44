import logging

log = logging.getLogger("paceline")


class Error(RuntimeError):
    """The job has failed, or has gone on without this worker. The message says why, and how to mend that."""

    __module__ = "paceline"


class InputError(Error, ValueError):
    """A setting or an argument is wrong, so trying again unchanged cannot help."""

    __module__ = "paceline"


class PeerLostError(Error):
    """A process that a call needed is lost, and the job goes on. The call can be made again."""
