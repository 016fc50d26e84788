"""Which safetensors files are a checkpoint's, and what their headers list. No values are read."""

import json
from pathlib import Path
from typing import NamedTuple

from weightsync.errors import PlanError

WHOLE, INDEX = "model.safetensors", "model.safetensors.index.json"
_MAX_HEADER_BYTES = 100_000_000  # As in the safetensors library.
_REMEDY = "download or save the model again"


class Listed(NamedTuple):
    file: Path
    shape: tuple[int, ...]
    dtype: str
    """As safetensors names it."""


def listing(path: Path) -> dict[str, Listed]:
    """The tensors of a folder or of one file, by name. A folder without safetensors has none."""
    places = _places(path)
    if places:  # Beside an index there may be a second copy of the model, under other names.
        files = sorted(set(places.values()))
    elif (path / WHOLE).exists():
        files = [path / WHOLE]
    else:
        files = sorted(path.glob("*.safetensors")) if path.is_dir() or path.suffix != ".safetensors" else [path]
    found = {name: each for file in files for name, each in _header(file).items() if places.get(name, file) == file}
    if missing := sorted(places.keys() - found.keys()):
        raise PlanError(f"{places[missing[0]]} lacks {missing[0]}, which {INDEX} lists; {_REMEDY}")
    return found


def _places(folder: Path) -> dict[str, Path]:
    if not (folder / INDEX).is_file():
        return {}
    try:
        listed = json.loads((folder / INDEX).read_bytes())["weight_map"]
        places = {name: folder / file for name, file in listed.items()}
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise PlanError(f"{folder / INDEX}: cannot read its weight_map ({error!r}); {_REMEDY}") from None
    # Saving one file over a sharded checkpoint leaves the old index, which transformers then ignores.
    return {} if (folder / WHOLE).exists() and folder / WHOLE not in places.values() else places


def _header(file: Path) -> dict[str, Listed]:
    try:
        with file.open("rb") as stream:
            nbytes = int.from_bytes(stream.read(8), "little")
            if nbytes > _MAX_HEADER_BYTES:
                raise ValueError("it does not start with their length")
            header = json.loads(stream.read(nbytes))
        header.pop("__metadata__", None)
        return {name: Listed(file, tuple(entry["shape"]), entry["dtype"]) for name, entry in header.items()}
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise PlanError(f"{file}: cannot read its safetensors headers ({error!r}); {_REMEDY}") from None
