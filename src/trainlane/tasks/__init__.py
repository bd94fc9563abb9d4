"""What is particular to a kind of model. The loop knows a task only through `tasks.base.Task`.

Importing this package imports no torch, so steps can use `tasks.ask`.
"""
