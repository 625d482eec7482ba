"""The `yolometer` command, for use from a checkout."""

import sys

from detection.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
