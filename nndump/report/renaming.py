"""The result of `rename`."""

from rich.console import Group

from nndump.capture.renaming import Renaming
from nndump.core.wording import count
from nndump.report.terminal import text


def renaming_text(result: Renaming, dry_run: bool) -> Group:
    if not result.renamed and not result.left:
        return Group(text(f"Nothing to rename: no graph file in {result.directory} lacks a network id."))
    lines = []
    if result.renamed:
        lines.append(text(f"{'Would rename' if dry_run else 'Renamed'} {count(len(result.renamed), 'file')}", "bold"))
        lines += [text(f"  {old.name} -> {new.name}") for old, new in result.renamed.items()]
    if result.left:
        lines.append(text(f"{'Would leave' if dry_run else 'Left'} {count(len(result.left), 'file')}", "bold"))
        lines += [text(f"  {path.name}: {reason}.") for path, reason in result.left.items()]
        lines.append(text("If you know a file's network id, state it with --assign FILE=ID.", "dim"))
    return Group(*lines)


def renaming_json(result: Renaming, dry_run: bool) -> dict[str, object]:
    return {
        "directory": result.directory,
        "dry_run": dry_run,
        "renamed": [{"from": old.name, "to": new.name} for old, new in result.renamed.items()],
        "left": [{"file": path.name, "reason": reason} for path, reason in result.left.items()],
        "warnings": result.warnings,
    }
