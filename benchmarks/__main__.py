"""Runs each benchmark in a separate process, and writes the results to docs/speed.md.

    python -m benchmarks [MODULE...]

If any MODULE is specified, its rows are printed and docs/speed.md is not modified.
"""

import sys

from benchmarks.table import main

if __name__ == "__main__":
    main(sys.argv[1:])
