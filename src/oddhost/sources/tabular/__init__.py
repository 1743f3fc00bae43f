"""Readers of tables (CSV, JSON Lines and Parquet), and the conversion of their cells to records."""
