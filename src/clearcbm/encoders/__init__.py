"""Image encoders: backbones, runtimes, the embedding cache and Dask."""
