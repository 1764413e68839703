"""The mainloop in which each warp loads fragments by `ldmatrix` and multiplies them by `mma.sync`."""
