"""Read and write the run folder. Only this package knows its layout, which docs/run-folder.md describes."""
