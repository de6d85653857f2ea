# FORWARD
import sys
from typing import TYPE_CHECKING

from squnitary._compiler import devices

if TYPE_CHECKING:
    from squnitary._compiler.devices import *  # noqa: F403
sys.modules[__name__] = devices
