"""The run folder. Nothing outside this package knows its layout, which docs/run-folder.md describes."""
