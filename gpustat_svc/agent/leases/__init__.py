"""How much memory each device has left, and who holds or waits for leases on it.

`account` does the sums for one device, and `ledger` holds the accounts of one reading. `fit` finds
the devices on which a `demand` fits. `leases` keeps the queue, and serves it with one
`scheduling_pass` for each reading. `granted` follows each lease from its grant to its end.
`reclaims` judges the leases that a restart has lost. `other_servers` keeps two servers off one
device. `holder_use` finds overruns, intruders and idle leases, and `news` is what holders are told.
`memory_figures` says what used memory means on this machine, and `idle_rule` whether a job is on a
device. `placement` chooses among the devices that fit. `grace` keeps them for earlier holders.
docs/sharing.md has the rules.
"""
