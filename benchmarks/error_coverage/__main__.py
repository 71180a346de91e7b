"""Measures the share of each upstream source's error messages that `epsim diagnose` recognises.

Usage: python -m benchmarks.error_coverage FOLDER [--source NAME] [--list | --missed]

FOLDER holds the checkouts that `sources.toml` names. A message is "known" if a rule, a timeout format or an entry of a
`known_errors` file matches it, and an "assertion" if it is explained by its condition. Only those two count as
recognised. The exit status is 1 if a source is below the target.
"""

import argparse
import sys
from collections import Counter
from pathlib import Path

from epsim.studies.diagnose.line_recognition import recognise

from .sources import read_sources

TARGET_SHARE = 0.9
COLUMNS = {"Known": ("rule", "timeout", "error"), "Assertions": ("assertion",), "Missed": ("attributed", "unknown")}
"""The kinds of recognition that each column counts."""


def main() -> int:
    sources = {source.name: source for source in read_sources()}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.error_coverage", description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="the folder that holds the upstream checkouts")
    parser.add_argument("--source", action="append", choices=sources, help="measure only this source; may be repeated")
    listing = parser.add_mutually_exclusive_group()
    listing.add_argument("--list", action="store_true", help="print every message, with what recognised it")
    listing.add_argument("--missed", action="store_true", help="print the messages that were not recognised")
    arguments = parser.parse_args()

    rows, is_target_met = [], True
    for name in arguments.source or sources:
        try:
            messages = sources[name].distinct_messages(arguments.folder)
        except FileNotFoundError as error:
            parser.error(str(error))
        kinds: Counter[str] = Counter()
        for message in messages:
            result = recognise(message.printed)
            kinds[result.kind] += 1
            if arguments.list or (arguments.missed and result.kind in COLUMNS["Missed"]):
                print(
                    name, f"{message.path}:{message.line}", result.kind, ",".join(result.ids), message.summary, sep="\t"
                )
        shares = {title: sum(kinds[kind] for kind in counted) / len(messages) for title, counted in COLUMNS.items()}
        is_target_met &= shares["Known"] + shares["Assertions"] >= TARGET_SHARE
        rows.append([name, sources[name].version, str(len(messages)), *(f"{share:.1%}" for share in shares.values())])
    header = ["Source", "Version", "Messages", *COLUMNS]
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(row), "|")
    return 0 if is_target_met else 1


if __name__ == "__main__":
    sys.exit(main())
