"""The state that outlasts the server: faults, cordons and events, in one SQLite database."""
