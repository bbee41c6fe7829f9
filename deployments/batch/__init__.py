"""A batch job: a file of requests in, a file of results out, on the same engine replicas as a server."""
