"""The options that name a device, for `run`, `debug` and `profile`."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

Command = TypeVar("Command", bound=Callable[..., Any])

_DEVICES = (
    "litert:reference|builtin|xnnpack|gpu, delegate:LIBRARY, adb:gpu|nnapi|xnnpack|delegate|armnn, ethosu, "
    "or 'exec:PROGRAM [ARGS]'"
)


def device_options(
    description: str = f"Where to run: {_DEVICES}.", *, required: bool = False
) -> Callable[[Command], Command]:
    """Gives a command `device`, which is text or None, and `device_options`, a dict."""
    device = click.option("--device", metavar="D", required=required, help=description)
    options = click.option(
        "--device-option",
        "device_options",
        metavar="KEY=VALUE",
        multiple=True,
        callback=_parsed,
        help="A setting of the device, such as timeout=SECONDS or serial=SERIAL. May be repeated.",
    )
    return lambda command: device(options(command))


def _parsed(_context: click.Context, _option: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    if not pairs:
        return {}
    from nndump.devices import parse_options

    return parse_options(pairs)
