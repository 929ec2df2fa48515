"""`edge doctor`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from edge.cli.options import (
    AsJson,
    Device,
)


def doctor(
    bundle: Annotated[
        Path | None, Argument(metavar="[BUNDLE]", help="Run its probe on each backend.")
    ] = None,
    timeout: Annotated[
        float, Option(metavar="SECONDS", min=0.01, max=86400, help="When a check counts as hung.")
    ] = 900,
    device: Device = 0,
    as_json: AsJson = False,
) -> None:
    """Show what is installed and what will be used, with a remedy for each gap."""
    from edge.doctor import examine
    from edge.runtime.bundle import Bundle

    findings = []
    for finding in examine(Bundle(bundle) if bundle else None, device, timeout):
        findings.append(finding)
        if not as_json:
            remedy = f"\n{'':24}remedy: {finding.remedy}" if finding.remedy else ""
            print(f"{finding.subject:24}{finding.state}{remedy}", flush=True)
    if as_json:
        print(json.dumps({"findings": list(map(asdict, findings))}))
    if any(finding.status == "failed" for finding in findings):
        raise Exit(1)
