"""Builds the C number codec. All else is in setup.cfg. Where the build fails, the package installs without it."""

from pathlib import Path

from setuptools import Extension, setup

SOURCES = Path("nndump/formats/numbers/c")

setup(
    ext_modules=[
        Extension(
            "nndump.formats.numbers._native",
            sources=sorted(path.as_posix() for path in SOURCES.glob("*.c")),
            depends=sorted(path.as_posix() for path in SOURCES.glob("*.h")),
            py_limited_api=True,
            optional=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
