"""Runs beside each replica: scrapes acceptance, corrects the live table, and serves status and metrics."""
