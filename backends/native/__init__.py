"""How backends arrange their bytes, and the way from there to the canonical form."""
