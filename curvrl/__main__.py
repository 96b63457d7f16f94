import sys

from curvrl.cli import main

sys.exit(main())
