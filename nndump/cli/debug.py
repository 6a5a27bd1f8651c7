"""`nndump debug`."""

from pathlib import Path
from typing import Any

import click

from nndump.cli.comparing import Reporting, comparing_options
from nndump.cli.run_options import device_options, input_options

_PATH = click.Path(path_type=Path)


@click.command("debug", short_help="Find the layer that a device gets wrong, a reproducer and a workaround.")
@click.argument("model", type=_PATH)
@device_options(required=True)
@input_options("By default, seeded random values.")
@click.option("-o", "--output", metavar="DIR", type=_PATH, help="Write reproducers and a workaround there.")
@click.option("--synthetic", is_flag=True, help="Write no reproducer that has the model's own weights or inputs.")
@click.option(
    "--repeat", type=click.IntRange(min=0), default=0, metavar="N", help="More runs, for a fault that comes and goes."
)
@comparing_options
def command(model: Path, reporting: Reporting, **options: Any) -> None:
    """Run MODEL and pieces of it on a device, and name each layer that the device gets wrong, and why.

    MODEL is a .tflite or an .armnn file. With -o, also write the smallest model that shows each fault, for a bug
    report, and MODEL rewritten so that the device gets it right.

    Exit status: 0 same or noise, 1 different, 2 incomplete or an error.
    """
    from nndump.api.debugging import debug

    force = reporting.exports.force
    reporting.run(lambda progress: debug(model, force=force, progress=progress, **options))
