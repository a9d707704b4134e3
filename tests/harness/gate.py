"""Holding ranks at a line until the test lets them pass."""


class Gate:
    """`wait` is one line of Python, for a cell."""

    def __init__(self, folder):
        self._file = folder / "gate"
        is_open = f"__import__('os').path.exists('{self._file}')"
        self.wait = f"while not {is_open}: __import__('time').sleep(0.02)"

    def open(self):
        self._file.touch()
