"""Runs: their options, the round loop and the run folder."""
