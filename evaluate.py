"""The same as `curvrl evaluate`."""

import sys

from curvrl.cli import main

if __name__ == "__main__":
    sys.exit(main(["evaluate", *sys.argv[1:]]))
