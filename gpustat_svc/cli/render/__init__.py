"""Messages as tables for people.

A server's text reaches rich only through `cells.text`, so it can be neither markup nor escape code.
"""
