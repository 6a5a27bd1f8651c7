"""nndump capture"""

import shlex
import sys
import time
from pathlib import Path

import click

from nndump.cli.output import emit, force_option, json_option, remark, say


def _split(_context: click.Context, _option: click.Parameter, flags: str) -> list[str]:
    try:
        return shlex.split(flags)
    except ValueError as error:
        raise click.BadParameter(f"{error}.") from error


@click.command("capture")
@click.option(
    "-o", "--output", metavar="DIR", type=click.Path(path_type=Path), required=True, help="The directory to write."
)
@click.option("-s", "--serial", metavar="SERIAL", help="The phone, if there are several.")
@click.option("--seconds", type=click.FloatRange(0, 1e6), metavar="N", help="Dump for this long, and not until Enter.")
@click.option("--profile", is_flag=True, help="Also have the driver time each layer. Close the app before you finish.")
@click.option("--driver-flags", metavar="FLAGS", default="", callback=_split, help="More flags, such as '-u 3,4'.")
@click.option("--folder", metavar="PATH", default="/data/local/tmp", help="Where on the phone to keep the dumps.")
@click.option("--dry-run", is_flag=True, help="Print the plan, and change nothing.")
@force_option
@json_option
def command(
    output: Path,
    serial: str | None,
    seconds: float | None,
    profile: bool,
    driver_flags: list[str],
    folder: str,
    dry_run: bool,
    force: bool,
    as_json: bool,
) -> None:
    """Get a dump directory from a phone's Arm NN driver.

    Restarts the driver with its own flags plus dumping, waits while you run the app, pulls the files, and restores the
    service and SELinux's mode, after Ctrl-C too. The phone's build must allow `adb root`.
    """
    from nndump.api.capturing import capture, plan_capture
    from nndump.report.capturing import captured_json, captured_text, plan_script

    def wait() -> None:
        until = "then press Enter" if seconds is None else f"within {seconds:g} s"
        remark(f"Dumping is on. Start the app afresh and run its model, {until}.")
        if seconds is None:
            sys.stdin.readline()
        else:
            time.sleep(seconds)

    flags = [*driver_flags, "-p"] if profile else driver_flags
    planned = plan_capture(output, serial=serial, folder=folder, flags=flags, dry_run=dry_run, force=force)
    plan, notes, used = planned.plan, planned.warnings, planned.phone.serial if planned.phone else None
    if dry_run and not as_json:
        say(plan_script(plan))
        for note in notes:
            remark(f"warning: {note}")
        return
    files = None
    if not dry_run:
        remark(plan_script(plan))
        files = capture(planned, wait)
    emit(
        as_json,
        lambda: captured_json(output, used, plan, files, notes),
        lambda: captured_text(output, files or ()),
        notes,
    )
