"""Restoring many files: the plan, the record in each result, and the overlapped batch."""
