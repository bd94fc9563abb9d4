"""Starting a job on N nodes and seeing it through. This knows a command line and a folder, never the training."""
