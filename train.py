"""The same as `curvrl train`."""

import sys

from curvrl.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
