"""Small fully connected networks in compiled loops. In eager torch, most of their time goes to anything but arithmetic.

numba compiles the loops at their first use and caches them. Only what trains imports this package.
"""
