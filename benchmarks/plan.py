"""Times each command of docs/planning.md, the first against its target: `python benchmarks/plan.py`.

With `--write`, it also renews the output that the page quotes.
"""

import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "planning.md"
TARGET_S = 20


def run(command: str) -> tuple[str, float, float]:
    """Its output, and its seconds of wall and of CPU time."""
    arguments = shlex.split(command.replace("\\\n", " "))
    before, start_s = os.times(), time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        out = subprocess.run([sys.executable, "-m", *arguments], cwd=folder, check=True, capture_output=True, text=True)
    wall_s, after = time.perf_counter() - start_s, os.times()
    cpu_s = after.children_user + after.children_system - before.children_user - before.children_system
    return out.stdout, wall_s, cpu_s


def excerpt(out: str, quoted: str) -> str:
    """The paragraphs of the output that take the place of those quoted: a heading's, or else the first."""
    paragraphs = out.strip().split("\n\n")
    by_heading = {paragraph.partition("\n")[0]: paragraph for paragraph in paragraphs}
    return "\n\n".join(by_heading.get(old.partition("\n")[0], paragraphs[0]) for old in quoted.strip().split("\n\n"))


def main() -> None:
    sections = re.split(r"(?=```sh\n)", PAGE.read_text())
    for number, section in enumerate(sections[1:], start=1):
        command = section.split("```")[1].removeprefix("sh\n").strip()
        out, wall_s, cpu_s = run(command)
        verdict = f"{'meets' if wall_s <= TARGET_S else 'MISSES'} {TARGET_S} s" * (number == 1)
        print(f"{command.splitlines()[0][:100]:<101}{wall_s:6.1f} s,{cpu_s:6.1f} s of CPU  {verdict}", flush=True)
        if quote := re.search(r"```text\n(.*?)\n```", section, re.DOTALL):
            sections[number] = section.replace(quote[1], excerpt(out, quote[1]))
    if "--write" in sys.argv:
        PAGE.write_text("".join(sections))


if __name__ == "__main__":
    main()
