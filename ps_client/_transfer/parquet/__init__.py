"""A table as a Parquet file with a row for each id, and a model as a folder of such files."""

ID, STEP, VALUES, RAW_ID, STATE = "id", "step", "values", "raw_id", "state:"
"""The columns of an export. The name of a state field follows `STATE`."""
