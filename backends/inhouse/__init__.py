"""Our own kernels. Both backends compute the reference's default dialect, bit for bit."""
