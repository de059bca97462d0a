"""The Container Device Interface: what a runtime would make of this node's specs, and why it fails.

`registry` finds the spec files, parses them into the classes of `spec`, and applies `validation`.
`mapping` matches each CDI device to the GPUs behind it, and `state` drops the devices of hidden
GPUs and runs the `checks` for GetConfig. `monitor` keeps that state up to date. For
PreviewInjection, `preview` applies `injection` to a caller's `oci` config and runs the same checks.

The code follows version 1.1.0 of the Go library that runtimes embed, including its quirks:
https://github.com/cncf-tags/container-device-interface/tree/v1.1.0
"""

# The names are here so that the command line can offer them without importing the whole package.
RUNTIMES = ("runc", "crun", "runsc")
