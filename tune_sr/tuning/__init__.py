"""One experiment: which trials run, which stop, and on what. The only package that imports Ray.

`ledger`, `sampler` and `asha` decide everything from the store's records and need no Ray themselves.
"""
