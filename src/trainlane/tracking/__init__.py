"""Copies what a run has recorded to MLflow. No rank takes part, so the server cannot hold training up."""
