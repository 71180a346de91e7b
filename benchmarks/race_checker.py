"""Compares the race checker and the exhaustive search with brute force, on more programs than the tests do.

Run it with `python -m benchmarks.race_checker [PROGRAMS]`. It stops at the first program on which they differ.
"""

import sys
import time
from collections import Counter

from tests.engine.test_against_brute_force import CHECKS


def main() -> None:
    num_programs = int(sys.argv[1]) if len(sys.argv) > 1 else 1000
    for check in CHECKS:
        start_s, kinds = time.process_time(), Counter(map(check, range(num_programs)))
        print(f"{check.__name__}: {dict(kinds)}, in {time.process_time() - start_s:.0f} s", flush=True)


if __name__ == "__main__":
    main()
