"""Runs trials on a Dask cluster. Only `runner` imports Dask at module level."""
