"""The compiler, which is private. docs/architecture.md describes it. From the bottom up:

numbers.py                        the scaled number
lower/                            a circuit becomes nodes, and the schedules that visit them
program.py  evidence.py           what an operation takes and gives
portable/  native/  host/         the JAX program, the C++ kernels, and the algebra in NumPy
primitive.py  backend.py          the operations, with their rules for JAX's transformations
queries/                          what users ask, made of those operations
"""
