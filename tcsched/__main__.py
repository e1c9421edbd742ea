import sys

from tcsched._cli.main import main

sys.exit(main())
