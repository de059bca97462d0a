"""The Container Device Interface: what a runtime would make of this node's specs, and why it fails.

    file ─► go_yaml ─► decode ─► validation ─► registry ─► mapping ─► state ─► GetConfig
                                                           (hidden      └─► preview ─► injection
                                                           GPUs end here)

The reference is the Go library that runtimes embed, at version 1.1.0, quirks included. `checks`
judges containers, whether a spec implies them or a caller brings one.
"""

# Here, so that the command line can offer them without loading the rest.
RUNTIMES = ("runc", "crun", "runsc")
