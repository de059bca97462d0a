"""Renders the API's messages as tables, with the rich library.

Text from a server must go through `cells.text`, so that it is never taken for markup or for
terminal escape codes.
"""
