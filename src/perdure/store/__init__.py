"""The SQL. Each operation is one synchronous function of a transaction."""
