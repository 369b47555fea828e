"""`kubectl drafttable`. It reaches the cluster only by running kubectl, so it needs no client library."""
