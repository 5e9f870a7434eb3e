import sys

from sparse_dit.cli import main

sys.exit(main())
