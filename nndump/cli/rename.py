"""nndump rename"""

from pathlib import Path

import click

from nndump.cli.output import emit, json_option


def _ids(_ctx: click.Context, _option: click.Parameter, values: tuple[str, ...]) -> dict[str, int]:
    ids: dict[str, int] = {}
    for value in values:
        name, _, number = value.rpartition("=")
        if not name or not number.isdecimal():
            raise click.BadParameter(f"{value!r} is not a file or timestamp and an id, such as 857_660147777=1.")
        if ids.setdefault(name, int(number)) != int(number):
            raise click.BadParameter(f"{name!r} is given two ids.")
    return ids


@click.command("rename")
@click.argument("directory", metavar="DIR", type=click.Path(path_type=Path))
@click.option("--assign", metavar="FILE=ID", multiple=True, callback=_ids, help="State the id of a file or timestamp.")
@click.option("--dry-run", is_flag=True, help="Say what would be renamed, and change nothing.")
@json_option
def command(directory: Path, assign: dict[str, int], dry_run: bool, as_json: bool) -> None:
    """Give timestamp-named graph files their network id.

    A file is renamed when --assign states its id, or when order and tensor shapes leave one possibility. A model and
    its DOT go together, and nothing is ever overwritten.
    """
    from nndump.api.captures import rename
    from nndump.report.renaming import renaming_json, renaming_text

    result = rename(directory, assign=assign, dry_run=dry_run)
    emit(as_json, lambda: renaming_json(result, dry_run), lambda: renaming_text(result, dry_run), result.warnings)
