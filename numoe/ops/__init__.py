"""The ops of a layer. Each has one file, with its kernels, their argument records and the function that launches them.

A launcher adds launches to a `Program`, and its results go to tensors that the caller made. Each kernel equals its twin
in `emulate` bit for bit.

A kernel may start before the one ahead of it has ended, and calls `wait_for_previous_kernel` before it reads what that
one writes. Every kernel waits, so when one has ended, all before it have.
"""
