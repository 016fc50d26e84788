"""The `--plot` flag of `plan` and `bench sync`."""

from pathlib import Path
from typing import TYPE_CHECKING

from weightsync.errors import UsageError

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def check_path(path: Path | None) -> Path | None:
    """The flag's callback, so that a bad path is refused before the work."""
    if path is not None:
        from matplotlib.backend_bases import FigureCanvasBase

        if path.suffix.lower().removeprefix(".") not in FigureCanvasBase.get_supported_filetypes():
            raise UsageError(f"--plot {path}: end the name in an image format, such as .png, .svg or .pdf")
        if not path.parent.is_dir():
            raise UsageError(f"--plot {path}: there is no folder {path.parent}")
    return path


def save(figure: "Figure", path: Path) -> None:
    try:
        figure.savefig(path, dpi=150, metadata={"Date": None} if path.suffix == ".svg" else None)
    except OSError as error:
        raise UsageError(f"--plot {path}: {error.strerror}") from None
