"""Batch jobs on tables: each row becomes a request, and the results are joined back to the rows."""
