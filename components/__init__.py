"""The pipeline's steps as KFP components. Each body only calls `trainlane.stages`."""
