"""`update(batch, program, state, error_slot)`: encode and count in one step, for a program without outputs.

It keeps no runs, so its scratch memory is bounded. It returns False if it has detected an invalid value in `batch`.
"""
