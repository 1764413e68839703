"""The kernels around the GEMMs. Each equals its twin in `emulate` bit for bit.

A kernel may start before the one ahead of it has ended, and calls `wait_for_previous_kernel` before it reads what that
one writes. Every kernel waits, so when one has ended, all before it have.
"""
