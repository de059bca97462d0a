"""One GPU node: the pipeline that publishes its snapshots, and the answers to the API's calls."""
