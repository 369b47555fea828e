"""Pure builders: from the resource and its target to Kubernetes objects."""
