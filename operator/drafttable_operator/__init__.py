"""The operator, in layers: `api` (the resource), `manifests` and `decide` (both pure), and `runtime` (I/O)."""
