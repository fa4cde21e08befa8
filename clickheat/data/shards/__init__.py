"""Map a function over shards of users, held in memory or in temporary files, locally or on a Dask cluster."""
