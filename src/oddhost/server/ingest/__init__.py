"""Ingestion: request payloads are decoded into records, which are then ordered and deduplicated per host."""
