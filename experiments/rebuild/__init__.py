"""Rebuild the docs' tables and figure from the runs in experiments/results."""
