"""The progress bar of training, studies, decoding and downloads."""

from typing import Self

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn


class ProgressBar:
    """A bar on standard error for the length of a `with` block. It is `visible` only on a terminal or in a notebook."""

    def __init__(self, title: str, total: int, *, done: int = 0, enabled: bool = True, in_bytes: bool = False) -> None:
        console = Console(stderr=True)
        self.visible = enabled and (console.is_terminal or console.is_jupyter)
        self._progress = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            DownloadColumn() if in_bytes else MofNCompleteColumn(),
            TimeRemainingColumn(),
            TextColumn("left"),
            console=console,
            transient=True,
            refresh_per_second=2,
            redirect_stdout=False,
        )
        self._task = self._progress.add_task(title, total=total, completed=done)

    def __enter__(self) -> Self:
        if self.visible:
            self._progress.start()
        return self

    def __exit__(self, *error: object) -> None:
        if self.visible:
            self._progress.stop()

    def update(self, done: int, title: str | None = None) -> None:
        self._progress.update(self._task, completed=done, description=title)
