"""From a source's readings to the bytes that callers get.

    poller ─► cache ─► source ─► roster ─► visibility ─► health ─► publication ─► views, streams

`feed` joins the parts.
"""
