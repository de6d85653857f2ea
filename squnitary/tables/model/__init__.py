"""A fitted table, and its queries in the terms of its own columns."""
