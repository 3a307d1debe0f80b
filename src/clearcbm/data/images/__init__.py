"""Image decoding and regions of interest."""
