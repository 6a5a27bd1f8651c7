"""What `graph` returns and prints."""

from dataclasses import dataclass
from pathlib import Path

from rich.console import Group, RenderableType

from nndump.analysis.results import Finding, Verdict
from nndump.core.display import Displayable
from nndump.core.wording import count
from nndump.report.comparison_json import finding_json
from nndump.report.comparison_words import layer_name
from nndump.report.terminal import text


@dataclass(frozen=True)
class Picture(Displayable):
    output: Path
    layer_count: int  # How many were drawn.
    network: int | None = None
    verdict: Verdict | None = None  # Only when it is coloured by error.
    findings: tuple[Finding, ...] = ()
    warnings: tuple[str, ...] = ()


def picture_text(picture: Picture) -> RenderableType:
    network = "" if picture.network is None else f" of network {picture.network}"
    verdict = f" The verdict is {picture.verdict}." if picture.verdict else ""
    lines = [f"Drew {count(picture.layer_count, 'layer')}{network} in {picture.output}.{verdict}"]
    for finding in picture.findings:
        lines.append(f"  {layer_name(finding.layer) if finding.layer else finding.cause}: {finding.evidence}.")
    return Group(*map(text, lines))


def picture_json(picture: Picture) -> dict[str, object]:
    return {
        "output": picture.output,
        "layer_count": picture.layer_count,
        "network": picture.network,
        "verdict": picture.verdict,
        "findings": [finding_json(finding) for finding in picture.findings],
        "warnings": picture.warnings,
    }
