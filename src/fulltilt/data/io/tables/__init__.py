"""Logs with a row for each step: CSV, Parquet and JSON."""
