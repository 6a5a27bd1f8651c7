"""A program: runs the .tflite model that is named once, on ones. Only a crash makes its exit status other than 0."""

import sys
from contextlib import suppress
from pathlib import Path


def main(path: Path) -> None:
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    interpreter = Interpreter(model_content=path.read_bytes(), experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    interpreter.allocate_tensors()
    for details in interpreter.get_input_details():
        interpreter.tensor(details["index"])().fill(1)
    interpreter.invoke()


if __name__ == "__main__":
    with suppress(Exception):  # The real run meets the same error, and words it.
        main(Path(sys.argv[1]))
