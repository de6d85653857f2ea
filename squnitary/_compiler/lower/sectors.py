from squnitary._compiler.lower.layout import within_sectors  # noqa: F401  # FORWARD
