"""How a backend is loaded and called, in this process or in another."""
