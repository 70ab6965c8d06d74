"""Calibration data, from what `--data` names to micro-batches.

`sources` opens a source, whose records `files` or `objects` reads. `forms` turns each record into a
row, and `rows` chooses among those. `encoder` and `chat` tokenize a row, and `samples` cuts, packs
and batches the results.
"""
