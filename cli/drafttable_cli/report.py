"""drafttable report"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from drafttable.errors import InputError
from drafttable.profile import Profile
from drafttable_cli.inputs import FILE, read_profile

if TYPE_CHECKING:
    from drafttable_cli.kubectl.snapshot import Snapshot

out_option = click.option(
    "--out", metavar="FILE", type=click.Path(path_type=Path), required=True, help="The HTML file to write."
)


@click.command()
@click.argument("path", metavar="PROFILE", type=FILE)
@out_option
def report(path: Path, out: Path) -> None:
    """Write one self-contained HTML page with a profile's plots."""
    profile = read_profile(path)
    if out.resolve() in (path.resolve(), (path / "profile.json").resolve()):
        raise InputError(f"--out: {out} is the profile itself")
    write_report(out, profile.engine.model if profile.engine else path.resolve().stem, profile)
    click.echo(f"Wrote {out}.")


def write_report(out: Path, title: str, profile: Profile | None, snapshot: Snapshot | None = None) -> None:
    from drafttable_cli.page.render import render  # No other command should pay for loading Jinja.

    page = render(title, profile, snapshot)
    try:
        out.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise InputError(f"--out: {out}: {error.strerror}") from None
