"""`nndump diff`."""

from pathlib import Path
from typing import Any

import click

from nndump.cli.comparing import Reporting, comparing_options, tolerance_options
from nndump.cli.tensor_options import tensor_info, tensor_options

_PATH = click.Path(path_type=Path)


@click.command("diff", short_help="Compare a candidate with a reference, and name the faulty layer.")
@click.argument("reference", type=_PATH)
@click.argument("candidate", type=_PATH)
@click.argument("more", metavar="", nargs=-1, type=_PATH)
@click.option("-i", "--input", "inputs", metavar="X...", type=_PATH, multiple=True, help="Run two models on these.")
@tolerance_options
@click.option("--layers", type=_PATH, help="The candidate's layer values: a Debug log or a -F folder.")
@click.option("--reference-layers", type=_PATH, help="The reference's layer values.")
@click.option("--model", type=_PATH, metavar="FILE", help="A .tflite or .armnn, for raw files and sides with none.")
@tensor_options
@comparing_options
def command(
    reference: Path,
    candidate: Path,
    more: tuple[Path, ...],
    inputs: tuple[Path, ...],
    dtype: str | None,
    scale: float | None,
    zero_point: int | None,
    shape: str | None,
    reporting: Reporting,
    **options: Any,
) -> None:
    """Say whether CANDIDATE differs from REFERENCE, at which layer, and why.

    Each is a dump directory, a folder of .npy or raw files, a Debug log or -F folder, or one tensor file.
    Where there are networks, replay tells rounding from faults; elsewhere the CTS tolerance does.

    With --input, as `run` takes it, they are two models, and both are run here. For a float model and its quantized
    twin, the layers are ranked by the error that each adds.

    Exit status: 0 same or noise, 1 different, 2 incomplete or an error.
    """
    from nndump.api.diffing import diff

    info = tensor_info(dtype, scale, zero_point, shape)
    if more and len(inputs) != 1:
        raise click.UsageError(f"{more[0]} is one too many; give --input once before all inputs, or before each.")
    reporting.run(
        lambda progress: diff(reference, candidate, inputs=inputs + more, info=info, progress=progress, **options)
    )
