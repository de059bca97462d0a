"""Helpers over the API's messages. They do no I/O, so agents and their clients can share them."""
