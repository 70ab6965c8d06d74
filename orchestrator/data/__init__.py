"""Calibration data: rows from files, then tokens, then micro-batches."""
