"""Fitting a mixture of circuits to the rows of a table."""
