"""Checks a range of the fallback's random graphs, and counts the schedules that they reach.

python -m tests.compiler.fallback.random_graphs 0 2000
python -m tests.compiler.fallback.random_graphs 137      # one graph, cut down to the part that fails
"""

import sys

from tests.compiler.fallback.random_graphs.check import FALLBACK
from tests.compiler.fallback.random_graphs.command import main

if __name__ == "__main__":
    sys.exit(main(FALLBACK, __doc__))
