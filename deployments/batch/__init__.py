"""A batch job: a file of requests in, a file of results out, on the deployments that serve HTTP."""
