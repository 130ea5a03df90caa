"""The command line. `app` and `flags` import no torch."""
