"""The mainloop of Hopper, whose warpgroups multiply tiles in shared memory."""
