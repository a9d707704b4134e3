"""The remote half as a runnable zip, so that nothing has to be installed on the cluster."""

from __future__ import annotations

import hashlib
import io
import zipfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import cloudpickle

_PACKAGE = Path(__file__).parents[1]
_SHIPPED = ("protocol", "output", "remote")
UNFIT_PYTHON = 78  # the zip's exit status when the Python that runs it will not do


@dataclass(frozen=True)
class Bundle:
    name: str  # by its hash, so that versions never mix and an upload happens once
    data: bytes


@cache
def bundle() -> Bundle:
    files = {
        "__main__.py": (_PACKAGE / "remote" / "bootstrap.py").read_bytes(),
        "jupyter_spmd/__init__.py": b"",  # the real one imports the notebook half
    }
    for part in _SHIPPED:
        files |= _sources(_PACKAGE / part, _PACKAGE.parent)
    pickler = Path(cloudpickle.__file__).parent
    files |= _sources(pickler, pickler.parent)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in sorted(files):
            # A bare ZipInfo has a fixed date, which keeps the hash a matter of content alone.
            archive.writestr(zipfile.ZipInfo(name), files[name], zipfile.ZIP_DEFLATED)
    data = buffer.getvalue()
    return Bundle(f"jupyter_spmd-{hashlib.sha256(data).hexdigest()[:16]}.zip", data)


def _sources(package: Path, root: Path) -> dict[str, bytes]:
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in package.rglob("*.py")}
