"""Reading and writing CSV and Parquet files. Nothing here imports JAX."""
