"""A table as a Parquet file with a row for each id, and a model as a folder of such files."""
