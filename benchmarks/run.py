"""Measures ddpviz beside its baselines, in one run. book/reference/performance.md gives the method."""

import argparse
import os
import platform
from importlib.metadata import version

import comparing
import idle
import launching
import lessons
import pictures
import recording
from common import Unavailable

ROWS = {
    row.__name__: row
    for row in (
        launching.rerun,
        launching.spawn,
        launching.first,
        launching.command,
        recording.recorder,
        launching.compare,
        comparing.compare_script,
        comparing.compare_large,
        comparing.compare_healthy,
        comparing.one_device,
        comparing.own_files,
        lessons.lesson,
        recording.watch,
        recording.scaling,
        pictures.pictures,
        launching.memory,
        idle.idle,
    )
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"{', '.join(ROWS)}; default: all")
    chosen = parser.parse_args().rows or list(ROWS)
    if unknown := set(chosen) - set(ROWS):
        parser.error(f"there is no row {', '.join(unknown)}; choose from {', '.join(ROWS)}")
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"  # every row and baseline is on the CPU
    machine = f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores"
    print(f"{machine}, Python {platform.python_version()}, torch {version('torch')}\n")
    print("| What | Measured | Target | Met |\n|---|---|---|---|", flush=True)
    missed = False
    for name in chosen:
        try:
            for result in ROWS[name]():
                missed |= not result.met
                print(f"| {' | '.join(result[:3])} | {'yes' if result.met else 'no'} |", flush=True)
        except Unavailable as reason:
            print(f"| {name} | not measured: {reason} | | |", flush=True)
    return int(missed)


if __name__ == "__main__":
    raise SystemExit(main())
