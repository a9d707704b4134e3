"""The remote half as a runnable zip, so that nothing has to be installed on the cluster."""

from __future__ import annotations

import _imp
import hashlib
import io
import marshal
import zipfile
from functools import cache, cached_property
from importlib.machinery import SourceFileLoader
from importlib.util import MAGIC_NUMBER
from pathlib import Path

import cloudpickle

_PACKAGE = Path(__file__).parents[1]
_SHIPPED = ("protocol", "output", "transfer", "remote")
_UNCHECKED_PYC_HEADER = MAGIC_NUMBER + (1).to_bytes(4, "little") + bytes(8)  # PEP 552
UNFIT_PYTHON = 78  # the zip's exit status when the Python that runs it will not do


class Bundle:
    """It holds bytecode too. A Python of another version skips that, and compiles the sources."""

    def __init__(self, sources: dict[str, Path]) -> None:
        self._sources = sources
        self._files = {name: path.read_bytes() for name, path in sorted(sources.items())}
        self._files["__main__.py"] = self._files["jupyter_spmd/remote/bootstrap.py"]
        self._files["jupyter_spmd/__init__.py"] = b""  # the real one imports the notebook half
        digest = hashlib.sha256(MAGIC_NUMBER + marshal.dumps(self._files, 2)).hexdigest()
        # By its content, so that versions never mix and an upload happens once.
        self.name = f"jupyter_spmd-{digest[:16]}.zip"

    @cached_property
    def data(self) -> bytes:
        compiled = {f"{name}c": _bytecode(name, path) for name, path in self._sources.items()}
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            for name, content in (self._files | compiled).items():
                archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED, 1)
        return buffer.getvalue()


@cache
def bundle() -> Bundle:
    sources: dict[str, Path] = {}
    for package in [_PACKAGE / part for part in _SHIPPED]:
        sources |= _sources(package, _PACKAGE.parent)
    sources["jupyter_spmd/patching.py"] = _PACKAGE / "patching.py"
    pickler = Path(cloudpickle.__file__).parent
    return Bundle(sources | _sources(pickler, pickler.parent))


def _sources(package: Path, root: Path) -> dict[str, Path]:
    return {path.relative_to(root).as_posix(): path for path in package.rglob("*.py")}


def _bytecode(name: str, path: Path) -> bytes:
    code = SourceFileLoader(name, str(path)).get_code(name)  # from __pycache__, if it is there
    vars(_imp)["_fix_co_filename"](code, name)
    return _UNCHECKED_PYC_HEADER + marshal.dumps(code)
