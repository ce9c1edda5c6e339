"""`python -m unibus`."""

import sys

from unibus.cli import main

sys.exit(main())
