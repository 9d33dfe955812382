"""`python -m zellige`."""

import sys

from zellige.cli import main

sys.exit(main())
