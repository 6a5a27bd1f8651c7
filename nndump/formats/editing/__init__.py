"""Edited copies of a model file, in which whatever was not edited is as the file has it."""

from pathlib import Path

from nndump.core import FormatError
from nndump.formats.editing.editor import CannotEdit, Editor, Piece

__all__ = ["CannotEdit", "Editor", "Piece", "open_editor"]


def open_editor(path: Path) -> Editor:
    from nndump.formats.editing.armnn import ArmnnEditor
    from nndump.formats.editing.tflite import TfliteEditor

    editors: dict[str, type[ArmnnEditor | TfliteEditor]] = {".armnn": ArmnnEditor, ".tflite": TfliteEditor}
    if path.suffix.lower() not in editors:
        path.stat()  # A missing file is the likelier mistake, and has the better message.
        raise FormatError(path, "is not a model that a device can run; give a .tflite or an .armnn file.")
    return editors[path.suffix.lower()](path)
