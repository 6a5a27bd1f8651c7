"""The options that say what a tensor file leaves out."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import click

if TYPE_CHECKING:
    from nndump.core import TensorInfo

Command = TypeVar("Command", bound=Callable[..., object])

_OPTIONS = (
    click.option("--dtype", metavar="TYPE", help="Stored type, such as float16 or uint8, where no network gives it."),
    click.option("--scale", type=float, help="Quantization scale, where no network gives it."),
    click.option("--zero-point", type=int, help="Quantization zero point; needs --scale.  [default: 0]"),
    click.option("--shape", metavar="N,H,W,C", help="Shape of a file that states none; one size may be -1."),
)


def tensor_options(command: Command) -> Command:
    """Adds the parameters `dtype`, `scale`, `zero_point` and `shape`; pass them on to `tensor_info`."""
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def tensor_info(
    dtype: str | None, scale: float | None, zero_point: int | None, shape: str | None
) -> "TensorInfo | None":
    """What the options say, or None if none was given."""
    from nndump.api.tensors import described

    return described(None, dtype, scale, zero_point, None if shape is None else _sizes(shape))


def _sizes(shape: str) -> list[int]:
    sizes = re.split(r"\s*[,xX\s]\s*", shape.strip("[](), "))
    if not all(re.fullmatch(r"-1|\d{1,18}", size) for size in sizes):
        raise click.BadParameter(f"{shape!r} is not a list of sizes such as 1,224,224,3.", param_hint="--shape")
    return [int(size) for size in sizes]
