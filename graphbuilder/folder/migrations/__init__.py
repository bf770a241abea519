"""Brings what earlier releases wrote up to the current format, as it is read.

Nothing else knows those formats.
"""

from pathlib import Path
from typing import Any

from graphbuilder.folder.migrations import format_1, format_2, format_3


def upgraded_manifest(fields: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The fields of the manifest in `folder`, in the current format. `format_version` stays as it was."""
    version = fields["format_version"]
    if version <= 1:
        fields = format_1.upgraded_manifest(fields)
    if version <= 2:
        fields = format_2.upgraded_manifest(fields)
    return format_3.upgraded_manifest(fields, folder) if version <= 3 else fields
