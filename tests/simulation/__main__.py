"""Runs the simulation on new seeds for some time, or replays one seed."""

import argparse
import itertools
import random
import sys
import time
from collections import Counter

from tests.simulation.life import simulate, tally

HOURS_PER_SEED = 2


def main():
    parser = argparse.ArgumentParser("make simulate ARGS=", description=__doc__)
    parser.add_argument("--minutes", type=float, default=5, help="real time to run for")
    parser.add_argument("--seed", type=int, help="replay only this seed")
    options = parser.parse_args()
    began, counts = time.monotonic(), Counter()
    seeds = itertools.count(random.randrange(10**9)) if options.seed is None else [options.seed]
    for seed in seeds:
        try:
            counts += simulate(seed, HOURS_PER_SEED)
        except AssertionError as violation:
            sys.exit(f'{violation}\nTo replay it: make simulate ARGS="--seed {seed}"')
        print(f"Seed {seed} passed.", flush=True)
        if time.monotonic() - began > 60 * options.minutes:
            break
    speed = counts["total seconds"] / (time.monotonic() - began)
    print(f"{tally(counts)}\nThat was {speed:,.0f} times as fast as real time.")


main()
