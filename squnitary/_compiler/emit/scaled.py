from squnitary._compiler.numbers import *  # noqa: F403  # FORWARD
