"""The report that `explain()` returns: its records, its advice, and its forms as text, a page and a graph."""
