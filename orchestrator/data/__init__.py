"""Calibration data, from what `--data` names to micro-batches.

A source (`sources`) is read as records (`files`, `hosted`, `objects`). Each record becomes a row
(`forms`), some rows are chosen (`draw`, `rows`), and those are tokenized (`encoder`, `chat`,
`masks`) into `samples`.
"""
