"""`python -m squnitary` is the `squnitary` command."""

import sys

from squnitary.cli import main

sys.exit(main())
