"""`count(program, runs, totals)`: add the counts to `totals` atomically, and return the outputs of `program`."""
