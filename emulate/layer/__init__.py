"""A twin of each step of a layer, and the pipeline that joins them."""
