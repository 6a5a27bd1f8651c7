"""`nndump debug`."""

from pathlib import Path
from typing import Any

import click

from nndump.cli.comparing import Reporting, comparing_options
from nndump.cli.device_options import device_options

_PATH = click.Path(path_type=Path)


@click.command("debug", short_help="Find the layer that a device gets wrong, a reproducer and a workaround.")
@click.argument("model", type=_PATH)
@click.argument("more", metavar="[--input X...]", nargs=-1, type=_PATH)
@device_options(required=True)
@click.option(
    "-i",
    "--input",
    "inputs",
    metavar="X",
    type=_PATH,
    multiple=True,
    help="A .npy, raw or dump file, or a dump directory.  [default: seeded random values]",
)
@click.option("-o", "--output", metavar="DIR", type=_PATH, help="Write reproducers and a workaround there.")
@click.option("--synthetic", is_flag=True, help="Write no reproducer that has the model's own weights or inputs.")
@click.option(
    "--repeat", type=click.IntRange(min=0), default=0, metavar="N", help="More runs, for a fault that comes and goes."
)
@comparing_options
def command(
    model: Path, more: tuple[Path, ...], inputs: tuple[Path, ...], reporting: Reporting, **options: Any
) -> None:
    """Run MODEL and pieces of it on a device, and name each layer that the device gets wrong, and why.

    MODEL is a .tflite or an .armnn file. With -o, also write the smallest model that shows each fault, for a bug
    report, and MODEL rewritten so that the device gets it right.

    Exit status: 0 same or noise, 1 different, 2 incomplete or an error.
    """
    from nndump.api.debugging import debug

    if more and len(inputs) != 1:
        raise click.UsageError("give one model, and --input once before all the input files or once before each.")
    force = reporting.exports.force
    reporting.run(lambda progress: debug(model, inputs=inputs + more, force=force, progress=progress, **options))
