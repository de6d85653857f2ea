from squnitary._compiler.evidence import Given, nothing_given  # noqa: F401  # FORWARD
