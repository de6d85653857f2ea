from squnitary._compiler.inputs import *  # noqa: F403  # FORWARD
