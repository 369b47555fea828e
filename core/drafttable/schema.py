"""The version of each stored format, and the way from its older versions. Standard library only, for the plugin.

A new optional field needs no new version, because readers ignore keys that they do not know. Any other change
appends a migration to the format's row, which raises the version of that format alone. Older releases refuse the
new version, and pods keep their sidecar and plugin through an upgrade: a format that they read cannot be raised
while such pods are supported.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from drafttable.errors import InputError

FIRST_VERSION = 1

Data = dict[str, Any]
Migration = Callable[[Data], Data]
"""From the parsed JSON of one version to that of the next. It must not change its argument."""

MIGRATIONS: dict[str, tuple[Migration, ...]] = {
    # The ConfigMap. Running pods read all but the last.
    "settings": (),
    "sidecar-settings": (),
    "profile": (),
    "live": (),
    "operator-record": (),
    # Between the operator and the tuning Job.
    "job-request": (),
    "job-entry": (),
    # A pod's run folder, and its sidecar's answer to the operator.
    "boot": (),
    "control": (),
    "engine-report": (),
    "sidecar-state": (),
    "replica-report": (),
    # The result of `drafttable bench`.
    "bench": (),
}
"""By format, oldest first."""


def version_of(name: str | None) -> int:
    """The version that this release writes. None stands for data that is no format of its own."""
    return FIRST_VERSION + (len(MIGRATIONS[name]) if name else 0)


def migrate(name: str | None, data: Data) -> Data:
    """`data` at this release's version. With no version it is of the first, as a profile written by hand is."""
    version, newest = data.get("version", FIRST_VERSION), version_of(name)
    if version not in range(FIRST_VERSION, newest + 1):
        known = f"version {newest}" if newest == FIRST_VERSION else f"versions {FIRST_VERSION} to {newest}"
        remedy = "; upgrade DraftTable" if isinstance(version, int | float) and version > newest else ""
        raise InputError(f"this release reads {known}, not {version!r:.40}{remedy}")
    for migration in MIGRATIONS[name][int(version) - FIRST_VERSION :] if name else ():
        try:
            data = migration(data)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise InputError(f"it says version {version}, but does not have that form: {error!r:.200}") from None
    return {**data, "version": newest}
