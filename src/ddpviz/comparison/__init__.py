"""Runs some work with a change switched on, measures its training, and compares it with a reference."""
