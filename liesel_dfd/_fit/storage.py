"""The file of a fit: a zip archive with a header in JSON and a pickle, each under a checksum."""

import json
import pickle
import zipfile
import zlib
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax

from .._engine.files import replacing
from .bytecode import Pickler

FORMAT = 1
_HEADER, _CONTENT = "liesel_dfd.json", "fit.pickle"


def write(file: Path, content: dict[str, Any]) -> None:
    versions = {name: version(name) for name in ("liesel", "jax")}
    header = {"format": FORMAT, "x64": content["x64"], "versions": versions}
    with replacing(file) as stream, zipfile.ZipFile(stream, "w") as archive:
        archive.writestr(_HEADER, json.dumps(header))
        with archive.open(_CONTENT, "w", force_zip64=True) as member:
            Pickler(member).dump(content)


def read(file: Path) -> dict[str, Any]:
    with file.open("rb") as stream:
        try:
            archive = zipfile.ZipFile(stream)
            header = json.loads(archive.read(_HEADER))
            if header["format"] <= FORMAT:
                content = archive.read(_CONTENT)
        except (
            zipfile.BadZipFile,
            zlib.error,
            KeyError,
            EOFError,
            OSError,
            ValueError,
            RuntimeError,
        ) as error:
            raise ValueError(
                f"{file} is damaged, or was not written by Fit.save ({error}). Restore it from a "
                "copy, or fit again under another name."
            ) from None
    if header["format"] > FORMAT:
        raise ValueError(
            f"{file} has format {header['format']}, and this release reads up to {FORMAT}. "
            "Upgrade liesel_dfd."
        )
    with jax.enable_x64(header["x64"]):
        return pickle.loads(content)
