"""What is particular to a kind of model, in one directory for each task.

The steps know a task only through its `spec.TaskSpec`, and the loop through `base.Trainer`. `registry` lists them.
"""
