"""`encode(batch, state, error_slot)`: return the runs of `batch`.

For an invalid value it returns no runs, and writes an error code to `state[error_slot]`. An asynchronous back end also
takes a `capacity`. It then returns `BoundedRuns`, and does not synchronize.
"""
