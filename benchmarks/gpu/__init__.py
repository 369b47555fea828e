"""`make gpu`: what only a GPU can show, in pieces that resume. docs/gpu.md describes it."""
