"""A judge's errors that do not stop the run."""

import warnings


class Failures:
    """Counts them for the logs, and warns of the first."""

    def __init__(self) -> None:
        self._count = 0
        self._warned = False

    def add(self, message: str) -> None:
        self._count += 1
        if not self._warned:
            self._warned = True
            warnings.warn(message, stacklevel=2)

    def take_counts(self) -> dict[str, float]:
        count, self._count = self._count, 0
        return {"failures": count}
