"""From sm_100a PTX to machine code for Hopper.

Compilers start this package once for each file that they assemble, so it imports the standard library alone.
"""
