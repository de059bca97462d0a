"""Listeners, TLS and sockets, for every program that serves."""
