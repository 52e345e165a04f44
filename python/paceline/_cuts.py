"""The cuts that a job of the table API needs, to let a late worker in or to have a lost shard replaced."""

from paceline._session import Session

PASSING = b"passing"  # Brought to such a cut, which the script did not ask for.


class Cuts:
    """A newcomer starts at the top of its loop, so the others come to a cut at the end of theirs.

    That is after the table that was declared last; or, if the loop leaves it out, after a table's second push.
    """

    def __init__(self, session: Session) -> None:
        self._session = session  # Each table holds this object, and so keeps the worker in its job.
        self._last = ""
        self._pushed_since_due: set[str] | None = None

    def on_declared(self, table: str) -> None:
        self._last = table
        self.on_cut()

    def on_cut(self) -> None:
        self._pushed_since_due = None

    def after(self, table: str, is_due: bool, has_pushed: bool = True) -> None:
        if self._pushed_since_due is None:
            if not is_due:
                return
            self._pushed_since_due = set()
        if table == self._last or (has_pushed and table in self._pushed_since_due):
            self.on_cut()
            self._session.worker.cut(PASSING)
        elif has_pushed:
            self._pushed_since_due.add(table)
