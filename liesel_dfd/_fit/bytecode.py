"""Saved functions under another minor version of Python, whose bytecode would crash this one.

A pickle holds a lambda or a nested function as bytecode, and every Liesel model has some. Those of
installed packages are compiled again from their source. A user's script may have changed since.
"""

import dis
import marshal
import os
import re
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from types import CodeType
from typing import Any

import cloudpickle
import dill
import liesel.model as lsl

_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


class Pickler(cloudpickle.Pickler):
    """Unlike dill, it takes along the global names that a script's functions use."""

    def reducer_override(self, item: Any) -> Any:
        if not isinstance(item, CodeType):
            return super().reducer_override(item)
        place = item.co_filename, item.co_qualname, item.co_firstlineno
        return _restored, (_PYTHON, marshal.dumps(item), *place)


def _restored(python: str, code: bytes, file: str, name: str, line: int) -> CodeType:
    """Saved fits name this function."""
    return marshal.loads(code) if python == _PYTHON else _recompiled(python, file, name, line)


def _nested(code: CodeType) -> Iterator[CodeType]:
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield inner
            yield from _nested(inner)


def _recompiled(python: str, file: str, name: str, line: int) -> CodeType:
    if path := re.fullmatch(r".*site-packages[\\/](.*)\.py", file):
        module = re.sub(r"[\\/]", ".", path[1]).removesuffix(".__init__")
        spec: Any = find_spec(module)
        codes = _nested(spec.loader.get_code(module)) if spec else ()
        named = [code for code in codes if code.co_qualname == name]
        found = named if len(named) == 1 else [c for c in named if c.co_firstlineno == line]
        if len(found) == 1:
            return found[0]
    raise ValueError(
        f"The file holds the function {name} (from {file}, line {line}) as Python {python} "
        f"compiled it, and this is Python {_PYTHON}. Open it under Python {python}."
    )


def _from_dill(*fields: Any) -> CodeType:
    fields = fields[-18:]
    instructions, (file, _, name, line) = fields[6], fields[10:14]
    # dill records no version. Every function has this instruction, which 3.14 renumbered.
    if dis.opmap["RESUME"] in instructions[::2]:
        return CodeType(*fields)
    return _recompiled("3.13" if _PYTHON == "3.14" else "3.14", file, name, line)


class _DillUnpickler(dill.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("dill._dill", "_create_code"):
            return _from_dill
        return super().find_class(module, name)


def load_model(path: str | os.PathLike[str]) -> lsl.Model:
    """Open what `lsl.save_model` has written, also under another version of Python.

    There `lsl.load_model` would crash the interpreter. A model that holds functions from your own
    script needs the version that saved it, and is refused with a message that names it.

    The file is a pickle, which can run code as it opens. Load only files that you trust.
    """
    with Path(path).expanduser().open("rb") as stream:
        return _DillUnpickler(stream).load()
