"""Small fully connected networks in compiled loops. In eager torch, overhead takes most of their time.

numba compiles the loops at their first use and caches them. Only training code imports this package.
"""
