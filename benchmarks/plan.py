"""Times each command in docs/planning.md, and compares the first with its target. Run `python benchmarks/plan.py`.

With `--write`, it also renews the output and the time that the page quotes.
With `--picture`, it only renews docs/planning.png, which needs the `browser` extra and Chromium on the PATH.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "planning.md"
TARGET_S = 20
TIMING_PATTERN = r"takes [\d.]+ s \([\d.]+ s of CPU\)"


def run_timed(command: str) -> tuple[str, float, float]:
    """Runs an epsim command in an empty folder. Returns its output, its wall time and its CPU time in seconds."""
    arguments = shlex.split(command.replace("\\\n", " "))
    before, start_s = os.times(), time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(
            [sys.executable, "-m", *arguments], cwd=folder, check=True, capture_output=True, text=True
        )
    wall_s, after = time.perf_counter() - start_s, os.times()
    cpu_s = after.children_user + after.children_system - before.children_user - before.children_system
    return done.stdout, wall_s, cpu_s


def select_excerpt(out: str, quoted: str) -> str:
    """Returns the new text for a quoted excerpt.

    Each quoted paragraph becomes the output's paragraph with the same first line or, if there is none, its first.
    A plan's answer without details is quoted whole.
    """
    answer, hint, _ = out.partition("\nAdd -v for the details")
    if hint and not quoted.startswith("Memory per GPU"):
        return answer
    paragraphs = answer.strip().split("\n\n")
    by_heading = {paragraph.partition("\n")[0]: paragraph for paragraph in paragraphs}
    return "\n\n".join(by_heading.get(old.partition("\n")[0], paragraphs[0]) for old in quoted.strip().split("\n\n"))


def first_command(section: str) -> str:
    return section.split("```")[1].removeprefix("sh\n").strip()


def save_screenshot(command: str) -> None:
    """Saves a picture of the top of the command's HTML page, down to its first heading."""
    from playwright.sync_api import sync_playwright

    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        report = Path(folder) / "plan.html"
        run_timed(f"{command} --report {shlex.quote(str(report))}")
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1120, "height": 800})
        page.goto(report.as_uri())
        height = page.locator("h2").first.evaluate("heading => heading.offsetTop") - 10
        clip = {"x": 0, "y": 0, "width": 1120, "height": height}
        page.screenshot(path=PAGE.with_suffix(".png"), full_page=True, clip=clip)


def main() -> None:
    sections = re.split(r"(?=```sh\n)", PAGE.read_text())
    if "--picture" in sys.argv:
        save_screenshot(first_command(sections[1]))
        return
    for number, section in enumerate(sections[1:], start=1):
        command = first_command(section)
        out, wall_s, cpu_s = run_timed(command)
        verdict = ""
        if number == 1:
            verdict = f"{'meets' if wall_s <= TARGET_S else 'MISSES'} {TARGET_S} s"
            sections[-1] = re.sub(TIMING_PATTERN, f"takes {wall_s:.1f} s ({cpu_s:.1f} s of CPU)", sections[-1])
        print(f"{command.splitlines()[0][:100]:<101}{wall_s:6.1f} s,{cpu_s:6.1f} s of CPU  {verdict}", flush=True)
        if quote := re.search(r"```text\n(.*?)\n```", section, re.DOTALL):
            sections[number] = sections[number].replace(quote[0], f"```text\n{select_excerpt(out, quote[1])}\n```")
    if "--write" in sys.argv:
        PAGE.write_text("".join(sections))


if __name__ == "__main__":
    main()
