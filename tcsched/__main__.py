import sys

from tcsched._tools.cli.main import main

sys.exit(main())
