"""Captions out: a result as a row, the table of formats, their writers, and where those write."""
