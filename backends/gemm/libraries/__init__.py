"""One file for each library's GEMMs."""
