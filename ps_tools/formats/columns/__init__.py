"""Tables with a row for each id: Parquet, Delta Lake, CSV, TSV and word vectors.

Each format is a `TableFile`, which gives named Arrow columns. One reader then chooses the columns
of ids, keys and values, and converts them exactly.
"""
