"""The files that users keep: recordings, reproducers and kernels' outputs."""
