"""All SQL of the server, for SQLite and PostgreSQL. Functions take a connection; callers own the transactions."""
