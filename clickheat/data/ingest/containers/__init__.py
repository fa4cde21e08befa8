"""Open delimited text, JSON, Parquet, Arrow, Avro and Excel files as tables of raw values."""
