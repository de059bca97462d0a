"""The web page for one node or many. Its server is a client of the agents."""
