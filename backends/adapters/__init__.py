"""One adapter per outside library. A library is imported only inside the functions that call it."""
