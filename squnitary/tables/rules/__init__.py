"""The rules of a table: each is a change of variables, from its columns to the circuit's."""
