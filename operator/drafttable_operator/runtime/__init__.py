"""Everything that talks to the cluster. Only this layer needs the `operator` extra."""
