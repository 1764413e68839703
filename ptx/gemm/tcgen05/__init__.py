"""The mainloop of sm_100, whose sums are in tensor memory."""
