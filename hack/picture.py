"""Draws the README's picture from a real cluster: picture.py [--out FILE] [ARGUMENTS OF kubectl drafttable status]"""

import argparse
import io
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from rich.console import CONSOLE_SVG_FORMAT, Console
from rich.terminal_theme import TerminalTheme
from rich.text import Text

COLUMNS = 100
# Black, red, green, yellow, blue, magenta, cyan, white and bright black, all legible on the dark ground.
INKS = ["484f58", "ff7b72", "3fb950", "d29922", "58a6ff", "bc8cff", "39c5cf", "b1bac4", "8b949e"]


def draw(command, output):
    inks = [tuple(bytes.fromhex(each)) for each in INKS]
    theme = TerminalTheme((13, 17, 23), (230, 237, 243), inks[:8], [inks[8], *inks[1:8]])
    console = Console(record=True, width=COLUMNS, file=io.StringIO(), color_system="standard", force_terminal=True)
    console.print(Text(f"$ {command}\n", style="bright_black"))
    console.print(Text.from_ansi(output.rstrip()))
    # rich asks for a web font, which a README may not load.
    template = re.sub(r"@font-face \{\{.*?\}\}\s*", "", CONSOLE_SVG_FORMAT, flags=re.DOTALL)
    template = template.replace("Fira Code,", "ui-monospace, Menlo, Consolas, DejaVu Sans Mono,")
    return console.export_svg(title="", theme=theme, code_format=template, unique_id="t")


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "docs/status.svg")
    args, rest = parser.parse_known_args()
    plugin = Path(sys.executable).with_name("kubectl-drafttable")
    env = os.environ | {"NO_COLOR": "", "FORCE_COLOR": "1", "COLUMNS": str(COLUMNS), "PYTHONUTF8": "1"}
    done = subprocess.run([plugin, "status", *rest], env=env, stdout=subprocess.PIPE, encoding="utf-8")
    if done.returncode:
        sys.exit(done.returncode)
    args.out.write_text(draw(shlex.join(["kubectl", "drafttable", "status", *rest]), done.stdout), encoding="utf-8")
    print(f"Wrote {args.out}.")


if __name__ == "__main__":
    main()
