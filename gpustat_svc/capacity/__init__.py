"""How much memory each device has left to promise, and to whom it has been promised.

`account` does the sums for one device, and `ledger` holds the accounts of one reading. `fit` judges
a `demand` against them. `leases` keeps each `claim`, held or waiting, and makes a `round` of the
queue at each reading.
"""
