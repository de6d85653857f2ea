"""The compiler, which is private: `lower` plans, `emit` runs plans, `queries` read off answers.

`parallel` is the only folder that knows of cores and devices.
"""
