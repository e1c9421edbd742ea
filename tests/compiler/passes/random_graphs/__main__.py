"""Checks a range of random graphs around tensor-core operators, and counts the templates that they reach.

python -m tests.compiler.passes.random_graphs 0 2000 --jobs 16
python -m tests.compiler.passes.random_graphs 137      # one graph, cut down to the part that fails
"""

import sys

from tests.compiler.fallback.random_graphs.command import main
from tests.compiler.passes.random_graphs.family import TENSOR_CORES

if __name__ == "__main__":
    sys.exit(main(TENSOR_CORES, __doc__))
