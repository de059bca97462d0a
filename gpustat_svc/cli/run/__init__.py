"""The `run` command, which holds a GPU lease for as long as a child process runs."""
