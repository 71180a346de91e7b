"""Compares the race checker and the exhaustive search with brute force, and step graphs with the engine.

It takes more programs than the tests do. Run it with `python -m benchmarks.race_checker`. It stops at the first
program on which they differ.
"""

import time
from collections import Counter

from tests.engine.scheduling.test_step_graph import check_a_graph_agrees_with_the_engine
from tests.engine.test_against_brute_force import CHECKS, check_every_result_is_reached


def main() -> None:
    for check in (*CHECKS, check_a_graph_agrees_with_the_engine):
        # The programs of that check are all synchronisation, so they have far more orders.
        num_programs = 200 if check is check_every_result_is_reached else 1000
        start_s, kinds = time.process_time(), Counter(map(check, range(num_programs)))
        print(f"{check.__name__}: {dict(kinds)}, in {time.process_time() - start_s:.0f} s", flush=True)


if __name__ == "__main__":
    main()
