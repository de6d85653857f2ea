# FORWARD
import sys
from typing import TYPE_CHECKING

from squnitary._compiler import rows

if TYPE_CHECKING:
    from squnitary._compiler.rows import *  # noqa: F403
sys.modules[__name__] = rows
