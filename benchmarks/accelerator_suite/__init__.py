"""The parts of `accelerator.py`. A new case or variant is an entry in `cases.CASES`."""
