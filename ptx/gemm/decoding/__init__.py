"""GEMMs whose warps decode packed weights into registers, for either `wgmma` or `mma.sync`."""
