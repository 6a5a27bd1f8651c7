"""Finds the packages, and builds the C number codec where there is a compiler. All else is in setup.cfg."""

from pathlib import Path

from setuptools import Extension, find_packages, setup

SOURCES = Path("nndump/formats/numbers/c")

setup(
    packages=[*find_packages(include=["nndump", "nndump.*"]), "nndump.converters"],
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
